//! Deciding which peers are reached over the network, and by which driver.

use crate::{Driver, Error, Result, Settings};
use unisono_drivers::net::{NetLink, Port, Reach};
use unisono_drivers::reliable::{Identity, Reliable};
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, NetCard, Plan};

/// A rank's open port, before it knows its peers.
pub struct Network<'a> {
    rank: Rank,
    plan: &'a Plan,
    settings: &'a Settings,
    port: Port,
}

fn refuse<T>(why: String) -> Result<T> {
    Err(Error::Join(why))
}

/// Ranks that differ in how they use the network would wait for each other in vain.
pub fn check_agreement(rank: Rank, plan: &Plan, cards: &[Card]) -> Result<()> {
    let host = plan.host_of[rank.index()];
    let differs = |other: &usize| {
        let is_neighbour = plan.host_of[*other] == host;
        let way = |card: &Card| {
            card.net.as_ref().map(|net| (net.sealed, is_neighbour && net.is_for_neighbours))
        };
        way(&cards[*other]) != way(&cards[rank.index()])
    };
    match (0..cards.len()).find(differs) {
        Some(other) => {
            refuse(format!("rank {other} and rank {rank} differ in the driver or seal setting"))
        }
        None => Ok(()),
    }
}

impl<'a> Network<'a> {
    /// Opens a port, unless shared memory serves every peer.
    pub fn open(rank: Rank, plan: &'a Plan, settings: &'a Settings) -> Result<Option<Self>> {
        let host = plan.host_of[rank.index()];
        let ranks = || (0..).map(Rank).zip(&plan.host_of).filter(|(other, _)| *other != rank);
        let neighbour = ranks().find(|(_, other)| **other == host).map(|(other, _)| other);
        let stranger = ranks().find(|(_, other)| **other != host).map(|(other, _)| other);
        let reach = match (settings.driver, neighbour, stranger) {
            (Some(Driver::Shm), _, Some(other)) => {
                return refuse(format!(
                    "the shm driver cannot reach rank {other}, which is on another host"
                ));
            }
            (Some(Driver::Xdp), Some(other), _) => {
                return refuse(format!(
                    "the xdp driver needs a host for each rank, and rank {other} is on this one too"
                ));
            }
            (Some(Driver::Udp), Some(_), None) => Reach::Loopback,
            (_, _, None) => return Ok(None),
            (_, _, Some(_)) => settings.interface.as_deref().map_or(Reach::Any, Reach::Named),
        };
        let port = Port::open(reach, settings.driver != Some(Driver::Udp))
            .or_else(|error| refuse(error.to_string()))?;
        Ok(Some(Self { rank, plan, settings, port }))
    }

    pub fn card(&self) -> Result<NetCard> {
        Ok(self.port.card(self.settings.seal, self.settings.driver == Some(Driver::Udp))?)
    }

    /// The transport, and for each rank whether it leads there.
    pub fn connect(
        mut self,
        cards: &[Card],
        notify: &mut impl FnMut(String),
    ) -> Result<(Reliable<NetLink>, Vec<bool>)> {
        let Self { rank, plan, settings, .. } = self;
        let is_here = |peer: usize| plan.host_of[peer] == plan.host_of[rank.index()];
        let is_udp_only = settings.driver == Some(Driver::Udp);
        let is_remote: Vec<_> = (0..cards.len())
            .map(|peer| peer != rank.index() && (is_udp_only || !is_here(peer)))
            .collect();
        let peers = cards.iter().enumerate().filter(|(peer, _)| is_remote[*peer]);
        let peers = peers.filter_map(|(peer, card)| {
            Some((Rank(peer as u32), card.net.as_ref()?, is_here(peer)))
        });
        let interface = self.port.find_peers(peers).or_else(|error| refuse(error.to_string()))?;
        let queue = match interface {
            _ if is_udp_only => None,
            None => Some(Err("the routes to the other hosts leave by another interface".into())),
            Some(_) if (0..rank.index()).any(is_here) => {
                Some(Err("the first rank of each host has the queue".into()))
            }
            Some(it) => Some(
                self.port
                    .open_queue(&it, cards.len())
                    .map_err(|error| format!("{}: {error}", it.name)),
            ),
        };
        let queue = queue.transpose().or_else(|why: String| {
            if settings.driver == Some(Driver::Xdp) {
                return refuse(format!("rank {rank} cannot use the xdp driver: {why}"));
            }
            notify(format!("using udp, not xdp: {why}"));
            Ok(None)
        })?;
        let incarnations = cards.iter().map(|card| card.incarnation).collect();
        let identity = Identity {
            job: plan.job,
            key: plan.key.clone(),
            rank,
            incarnations,
            is_sealed: settings.seal,
        };
        let limit = self.port.datagram_limit();
        Ok((Reliable::new(self.port.into_link(queue), identity, limit), is_remote))
    }
}
