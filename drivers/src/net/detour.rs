//! Meeting a peer in another network. The lanes run from end to end as ever, and their ways are
//! the gateways' ports.

use super::{MISMATCH, Net, Peer};
use crate::seal::{Identity, Party, gateway_pass};
use std::io;
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::atlas::{Atlas, GatewayCards, MachineId};
use unisono_uapi::control::JobKey;
use unisono_uapi::net::{Driver, NetCard};
use unisono_uapi::stream::{FOR_CONDUIT, Hello};
use zerocopy::FromZeros;

/// A route, as the rank at its start needs it.
#[derive(Clone, Debug)]
pub struct Detour {
    /// The first gateway.
    pub(super) machine: MachineId,
    pub(super) entrance: NetCard,
    /// The largest datagram that every gateway, and the peer, takes.
    pub(super) datagram_limit: usize,
    /// Whether every network between the gateways allows TCP.
    has_streams: bool,
    names: Vec<String>,
}

impl Detour {
    /// The routes from one machine to the rank with `card` on another, but for those with a gateway
    /// that is not up. `None` if the two share a network.
    pub fn all(
        atlas: &Atlas,
        gateways: &GatewayCards,
        (from, to): (MachineId, MachineId),
        card: &NetCard,
    ) -> Option<Result<Vec<Self>, String>> {
        let routes = atlas.routes(from, to);
        let name = |gateway: &MachineId| atlas.machine(*gateway).name.clone();
        let is_datagrams_only = |pair: &[MachineId]| {
            let driver = atlas.network_between(pair[0], pair[1]).and_then(|it| it.driver);
            matches!(driver, Some(Driver::Xdp | Driver::Udp))
        };
        let has_streams = !routes.iter().flat_map(|route| route.windows(2)).any(is_datagrams_only);
        let detour = |route: &Vec<MachineId>| {
            let cards: Vec<_> = route.iter().map(|it| gateways.get(it)).collect::<Option<_>>()?;
            let addresses = cards.iter().chain([&card]).flat_map(|card| &card.addresses);
            Some(Self {
                machine: route[0],
                entrance: cards[0].clone(),
                datagram_limit: addresses.map(|it| it.datagram_limit.into()).min()?,
                has_streams,
                names: route.iter().map(name).collect(),
            })
        };
        let detours: Vec<_> = routes.iter().filter_map(detour).collect();
        let down = routes.iter().flatten().filter(|it| !gateways.contains_key(it)).map(name);
        (!routes.is_empty()).then(|| match detours.is_empty() {
            true => Err(format!("these gateways are not up: {}", Vec::from_iter(down).join(", "))),
            false => Ok(detours),
        })
    }
}

/// What a rank shows a gateway, to open a conduit.
#[derive(Debug)]
pub struct Passport {
    hello: Hello,
    pub pass: JobKey,
}

impl Passport {
    fn of(identity: &Identity) -> Self {
        let hello = Hello {
            version: WIRE_VERSION,
            purpose: FOR_CONDUIT,
            job: identity.job_on_wire(),
            caller: identity.own.rank.0.into(),
            incarnation: identity.own.incarnation.into(),
            ..Hello::new_zeroed()
        };
        Self { hello, pass: gateway_pass(&identity.key) }
    }

    pub fn hello_for(&self, gateway: MachineId) -> Hello {
        Hello { callee: gateway.0.into(), ..self.hello }
    }
}

impl Net {
    /// Prepares for peers behind gateways. Call it before asking for the descriptors.
    pub fn expect_detours(&mut self) -> io::Result<()> {
        if self.own.has_datagrams {
            return Ok(());
        }
        self.datagrams.link_mut().use_conduits(Passport::of(self.streams.identity()))
    }

    /// Like [`meet`](Self::meet), for a peer that `detours` lead to.
    pub fn meet_beyond(
        &mut self,
        peer: Party,
        card: &NetCard,
        detours: &[Detour],
    ) -> Result<(), String> {
        if card.sealed != self.own.sealed {
            return Err(MISMATCH.into());
        }
        let has_streams =
            self.own.has_streams && card.has_streams && detours.iter().all(|it| it.has_streams);
        // Where the ends have no lane in common, gateways turn datagrams into a stream and back.
        let has_datagrams = self.own.has_datagrams && card.has_datagrams || !has_streams;
        let (link, mut open, mut obstacle) = (self.datagrams.link_mut(), Vec::new(), String::new());
        for detour in detours {
            match link.way_into(detour) {
                Ok(way) => open.push((detour, way)),
                Err(why) => {
                    obstacle = format!("gateway {} is out of reach: {why}", detour.names[0])
                }
            }
        }
        if open.is_empty() {
            return Err(obstacle);
        }
        let ways = link.meet_beyond(peer.rank, &open, has_datagrams, has_streams);
        self.streams.meet(peer, ways.iter().map(|way| way.address).collect(), false, true);
        self.datagrams.meet(peer);
        let routes: Box<[_]> = open.iter().map(|(detour, _)| detour.names.clone()).collect();
        let through = Vec::from_iter(routes.iter().map(|names| names.join(" and "))).join(", or ");
        let host = format!("{} (through {through})", card.host).into();
        self.reads_datagrams |= has_datagrams;
        self.peers[peer.rank.index()] =
            Peer { has_datagrams, has_streams, host, routes, ..Peer::default() };
        Ok(())
    }
}
