//! A rank's account of itself, for `unisono status`.

use crate::protocol::Engine;
use unisono_drivers::Transport;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::control::FromRank;
use unisono_uapi::status::*;

pub fn make(engine: &Engine<Lanes>, activity: &Activity) -> FromRank {
    let Engine { core, transport } = engine;
    let mut operations = core.operations(matches!(activity, Activity::Waiting { .. }));
    let peer = |rank| PeerReport {
        rank,
        presence: core.presence(rank),
        lanes: vec![if transport.shares_memory(rank) { "shm" } else { "udp" }.into()],
        retransmits: 0,
    };
    FromRank::Report(Report {
        operations: operations.by_ref().take(MAX_OPERATIONS_LISTED).collect(),
        operations_unlisted: operations.count() as u64,
        peers: core.peers_by_interest().take(MAX_PEERS_LISTED).map(peer).collect(),
        ..Report::of(activity.clone())
    })
}
