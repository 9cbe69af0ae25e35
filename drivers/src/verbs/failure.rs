//! What happens when a rail fails, and how a connection is taken down.
//!
//! | The rail | Then |
//! |---|---|
//! | carried only reads | They move to the other rail. |
//! | never answered, like all others | The network lanes take over, or if they may not, the peer is lost. |
//! | carried frames | The peer is lost, as it is not known which arrived. |

use super::contact::{Connection, Stage, brief};
use super::ibv::Event;
use super::rail::{Step, Work};
use super::{Route, Verbs};
use crate::{Loss, Nanos, Sink, Transport};
use rustix::event::{Timespec, epoll};
use std::mem::MaybeUninit;
use unisono_uapi::Rank;
use unisono_uapi::verbs::{Letter, MOST_PORTS, RAILS};

/// To a queue pair, a peer that has ended is like a cut cable. The network lanes get this long to
/// tell the two apart.
const GRACE: Nanos = 2_000_000_000;

impl Verbs {
    /// Reads the descriptors that are ready, and fails the rails that their news ends.
    pub(super) fn read_events(&mut self, now: Nanos) {
        let mut room = [MaybeUninit::uninit(); 2 * MOST_PORTS];
        let ready = epoll::wait(&self.events, &mut room, Some(&Timespec::default()));
        let ready = ready.map_or(&[][..], |(ready, _)| ready);
        let patience = self.net.host_timeout() / 2;
        for (index, port) in (0..).zip(&mut self.ports) {
            let mut strike = |&(peer, index): &(Rank, usize), why: &str, spares_idle: bool| {
                if let Some(rail) = self.peers[peer.index()].rail(index)
                    && (!spares_idle || rail.awaits_completion())
                {
                    rail.failure.get_or_insert_with(|| why.into());
                    self.troubled.push(peer);
                }
            };
            if ready.iter().any(|event| { event.data }.u64() == index) {
                port.queues.clear_events();
                while let Some(event) = port.found.device.next_event() {
                    match event {
                        Event::PairFailed(number, why) => port
                            .owners
                            .get(&number)
                            .into_iter()
                            .for_each(|it| strike(it, &why, false)),
                        Event::AllFailed(why) => port.failure = Some(why),
                        Event::LinkChanged if port.found.is_active() => port.down_since = None,
                        Event::LinkChanged => _ = port.down_since.get_or_insert(now),
                    }
                }
            }
            if let Some(why) = &port.failure {
                // Those of a device that is gone would stay readable.
                port.descriptors().into_iter().for_each(|it| _ = epoll::delete(&self.events, it));
                port.owners.values().for_each(|it| strike(it, why, false));
            } else if port.down_since.is_some_and(|since| now - since > patience) {
                // A link that is back in time costs only retries. Not every device counts them while
                // it cannot send.
                port.owners.values().for_each(|it| strike(it, "the link is down", true));
            }
        }
    }

    /// Closes `peer`'s failed rails, and draws the consequence.
    #[cold]
    pub(super) fn review(&mut self, peer: Rank) {
        for index in 0..RAILS {
            let state = &mut self.peers[peer.index()];
            let Some(rail) = state.rail(index) else { continue };
            let (Some(why), was_proven) = (rail.failure.clone(), rail.step == Step::Proven) else {
                continue;
            };
            let (port, destination) =
                (self.ports[rail.port].name(), state.pairs[index].destination());
            let cause = format!("{port} to {destination}: {why}");
            self.chain.counters.rails_failed += 1;
            let Some(connection) = &mut state.connection else { return };
            if connection.stage == Stage::Open && connection.lead == index {
                return self.fail(peer, format!("RDMA failed, from {cause}"), crate::now() + GRACE);
            }
            if was_proven {
                self.notices.push(format!("going on without the RDMA rail from {cause}"));
            }
            connection.causes.push(cause);
            self.close_rail(peer, index);
            self.advance_loans(peer);
        }
        let Some(connection) = &self.peers[peer.index()].connection else { return };
        if let Some(fault) = connection.inflow.fault {
            return self.fail(peer, fault.into(), 0);
        }
        if connection.stage == Stage::Opening && connection.rails.iter().all(Option::is_none) {
            let pairs = self.peers[peer.index()].pairs.len();
            if let Some(index) = connection.is_tried[..pairs].iter().position(|is_tried| !is_tried)
            {
                return self.call(peer, index);
            }
            let why = format!("no RDMA port reaches it: {}", connection.causes.join("; "));
            // If frames have come, the peer takes the connection for open.
            if self.is_required || connection.inflow.has_begun {
                return self.fail(peer, why, crate::now() + GRACE);
            }
            self.pass_to_network(peer, &why);
        }
    }

    /// Has the network lanes carry the frames for `peer`, none of which has gone by RDMA.
    pub(super) fn pass_to_network(&mut self, peer: Rank, why: &str) {
        if !std::mem::replace(&mut self.is_net_used, true) {
            self.notices.push(format!("using udp and tcp, not verbs, for some peers: {why}"));
        }
        self.dismantle(peer);
        self.peers[peer.index()].route = Route::Network;
        (self.is_net_busy, self.has_news) = (true, true);
    }

    /// Gives `peer` up, tells it so, and has the loss reported at `report_at`.
    #[cold]
    pub(super) fn fail(&mut self, peer: Rank, why: String, report_at: Nanos) {
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        if matches!(connection.stage, Stage::Failed(..)) {
            return;
        }
        let letter = Letter::Failed(brief(&why));
        connection.stage = Stage::Failed(why, report_at);
        self.close_rails(peer);
        self.tell(peer, &letter);
        self.net.watch(peer);
        self.unsettle(peer);
    }

    /// Reports the failures that are due, and has the peers that are being called watched.
    pub(super) fn mind_unsettled(&mut self, now: Nanos, sink: &mut impl Sink) {
        self.unsettled.retain(|&peer| match self.peers[peer.index()].connection.as_deref() {
            None => false,
            Some(it) if it.stage == Stage::Open && !it.is_calling() => false,
            Some(Connection { stage: Stage::Failed(why, report_at), .. }) if *report_at <= now => {
                self.lost.push((peer, Loss::Broken(why.clone())));
                false
            }
            Some(_) => {
                self.net.watch(peer);
                true
            }
        });
        while let Some((peer, loss)) = self.lost.pop() {
            self.forget(peer, sink);
            sink.lost(peer, loss);
        }
    }

    /// Stops a rail, and takes back all that it held. What has arrived on it stays to be polled.
    fn close_rail(&mut self, peer: Rank, index: usize) {
        let Some(rail) = self.peers[peer.index()].rail(index) else { return };
        rail.failure.get_or_insert_default();
        rail.pair.halt();
        let port = rail.port;
        self.reap_all_of(port);
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        let Some(mut rail) = connection.rails[index].take() else { return };
        let unfinished = rail.take_unfinished();
        if connection.lead == index {
            connection.outflow.discard(&mut self.ports[port]);
        }
        self.ports[port].owners.remove(&rail.pair.address.number);
        if rail.reads == 0 {
            self.ports[port].halted.push((rail.pair, crate::now()));
        } else {
            // Only destroying it is sure to keep the device out of the program's buffers. Its last
            // completions must not be taken for those of the next owner of its number.
            self.drop_windows(peer, index);
            drop(rail);
            self.reap_all_of(port);
        }
        for work in unfinished {
            match work {
                Work::Packet { buffer: Some(buffer), .. } => self.ports[port].give_back(buffer),
                work => self.on_loan_work(peer, index, work, false),
            }
        }
        self.drop_holds(peer, index);
    }

    pub(super) fn close_rails(&mut self, peer: Rank) {
        (0..RAILS).for_each(|index| self.close_rail(peer, index));
        self.advance_loans(peer);
    }

    /// Drops the connection, whose rails are closed.
    pub(super) fn dismantle(&mut self, peer: Rank) {
        if self.peers[peer.index()].connection.take().is_some() {
            self.rings.remove(peer);
            self.connected.retain(|&other| other != peer);
            self.unposted.retain(|&other| other != peer);
        }
    }
}
