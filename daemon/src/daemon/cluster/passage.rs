//! Calling a daemon: directly, or through the daemons of gateways where no network is shared.

use super::wire::{self, Fault, Opener, Sealer};
use super::{Cluster, HANDSHAKE_PATIENCE, tune};
use crate::node::lock;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use tokio::net::TcpStream;
use tokio::time::timeout;
use unisono_drivers::net::Netlink;
use unisono_uapi::cluster::{NodeId, Passage, ToNode};

/// More than a route has gateways, as a cluster file has fewer networks.
pub const MOST_HOPS: u8 = 64;

/// Whether not even the kernel has answered. It does for a daemon that has died.
pub fn is_silence(error: &io::Error) -> bool {
    use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable)
}

async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(HANDSHAKE_PATIENCE, TcpStream::connect(address)).await?.and_then(tune)
}

/// The address of a node in a shared network. A gateway is known by one that may be on its far side.
fn near_address(node: &NodeId) -> SocketAddr {
    let Some((card, netlink)) = node.gateway.as_ref().zip(Netlink::open().ok()) else {
        return node.address;
    };
    let ips = [node.address.ip()].into_iter().chain(card.addresses.iter().map(|it| it.ip));
    let routed = ips.filter_map(|ip| {
        Some((netlink.route(ip).filter(|it| !it.is_local)?.gateway.is_some(), ip))
    });
    routed
        .min_by_key(|(is_far, _)| *is_far)
        .map_or(node.address, |(_, ip)| (ip, node.address.port()).into())
}

impl Cluster {
    /// The node at `address` if it is known, and the first gateways on the way there, if any are needed.
    fn way_to(&self, address: SocketAddr) -> Option<(NodeId, Option<Vec<NodeId>>)> {
        let (site, mut nodes) = (self.site.as_ref()?, lock(&self.members).all());
        let (node, _) = nodes.iter().find(|(node, _)| node.address == address)?.clone();
        let routes = site.file.control_routes(site.own, site.file.machine_called(&node.name)?);
        let place = |it: &NodeId| {
            routes.iter().position(|route| site.file.machine_called(&it.name) == Some(route[0]))
        };
        nodes.retain(|(it, _)| it.gateway.is_some() && place(it).is_some());
        nodes.sort_by_key(|(it, is_up)| (!is_up, place(it)));
        Some((node, (!routes.is_empty()).then(|| nodes.into_iter().map(|(it, _)| it).collect())))
    }

    /// A connection to the daemon at `address`, through at most `hops` gateways.
    pub(super) async fn connect(&self, address: SocketAddr, hops: u8) -> io::Result<TcpStream> {
        let gateways = match self.way_to(address) {
            None => return dial(address).await,
            Some((node, None)) => return dial(near_address(&node)).await,
            Some((_, Some(gateways))) => gateways,
        };
        let mut outcome = Err(io::Error::other("no gateway leads there"));
        for gateway in gateways.iter().filter(|_| hops > 0) {
            outcome = self.pass(gateway, ToNode::Onward(address, hops - 1)).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn pass(&self, gateway: &NodeId, request: ToNode) -> io::Result<TcpStream> {
        let stream = dial(near_address(gateway)).await?;
        let asking = async {
            let (mut opener, mut sealer) = wire::secure(stream, &self.key, true).await?;
            sealer.send(&request).await?;
            Ok::<_, Fault>((opener.next().await?, wire::unseal(opener, sealer)))
        };
        match timeout(3 * HANDSHAKE_PATIENCE, asking).await {
            Ok(Ok((Passage::Open, stream))) => Ok(stream),
            Ok(Ok((Passage::Silent, _))) => Err(ErrorKind::HostUnreachable.into()),
            _ => Err(ErrorKind::ConnectionRefused.into()),
        }
    }

    /// Joins a proven caller to the member at `address`. The two then shake hands themselves.
    pub(super) async fn pass_on(
        &self,
        (opener, mut sealer): (Opener<TcpStream>, Sealer<TcpStream>),
        address: SocketAddr,
        hops: u8,
    ) -> Result<(), Fault> {
        let is_gateway = self.site.as_ref().is_some_and(|site| site.forwarder.is_some());
        if !is_gateway || self.way_to(address).is_none() {
            return Ok(sealer.send(&Passage::Closed).await?);
        }
        match self.connect(address, hops.min(MOST_HOPS)).await {
            Ok(mut onward) => {
                sealer.send(&Passage::Open).await?;
                tokio::io::copy_bidirectional(&mut wire::unseal(opener, sealer), &mut onward)
                    .await?;
            }
            Err(error) if is_silence(&error) => sealer.send(&Passage::Silent).await?,
            Err(_) => sealer.send(&Passage::Closed).await?,
        }
        Ok(())
    }
}
