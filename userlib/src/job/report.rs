//! A rank's account of itself, for `unisono status`.

use super::bypass::Bypass;
use crate::protocol::Engine;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::net::Net;
use unisono_drivers::verbs::Verbs;
use unisono_uapi::control::FromRank;
use unisono_uapi::status::*;

fn packets(net: &Net) -> Packets {
    let counters = net.datagrams().counters();
    Packets {
        sent: counters.packets_sent,
        received: counters.packets_received,
        received_by_xdp: net.datagrams().link().bypassed(),
        retransmits: counters.retransmits,
        rejected: counters.malformed + counters.foreign + counters.damaged + counters.replayed,
    }
}

fn rdma(verbs: &Verbs) -> Box<Rdma> {
    Box::new(Rdma {
        ports: verbs.port_names().map(Into::into).collect(),
        counters: verbs.counters(),
    })
}

pub fn make(engine: &Engine<Lanes>, activity: &Activity, bypass: &Bypass) -> FromRank {
    let Engine { core, transport, groups } = engine;
    let peer = |rank| {
        let (presence, network) = (core.presence(rank), transport.report(rank));
        let mut lanes = match &network {
            _ if presence != Presence::Present => Vec::new(),
            None => vec!["shm".into()],
            Some(network) if network.streams.is_empty() => vec![network.driver.to_string()],
            Some(network) => vec![network.driver.to_string(), "tcp".into()],
        };
        lanes.dedup();
        if let Some((last, network)) = lanes.last_mut().zip(network.as_ref()) {
            network.gateways.iter().for_each(|gateway| *last += &format!(">{gateway}"));
        }
        let (retransmits, round_trip_ns) =
            network.map_or((0, 0), |network| (network.retransmits, network.round_trip_ns));
        PeerReport { rank, presence, lanes, retransmits, round_trip_ns }
    };
    let peers: Vec<_> = core.peers_by_interest().take(MAX_PEERS_LISTED).map(peer).collect();
    let is_far = |peer: &PeerReport| peer.lanes.first().is_some_and(|lane| lane != "shm");
    let mut operations = core.operations(matches!(activity, Activity::Waiting { .. }));
    FromRank::Report(Report {
        activity: activity.clone(),
        operations: operations.by_ref().take(MAX_OPERATIONS_LISTED).collect(),
        operations_unlisted: operations.count() as u64,
        packets: transport.net().map(packets).unwrap_or_default(),
        queue: transport.net().and_then(|net| net.datagrams().link().queue_terms().cloned()),
        without_xdp: bypass.lack().filter(|_| peers.iter().any(is_far)).map(String::from),
        rdma: transport.verbs().map(rdma),
        peers,
        groups: groups.iter().flat_map(|groups| groups.report(core)).collect(),
    })
}
