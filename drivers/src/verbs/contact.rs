//! Making a connection on first contact.
//!
//! For a rail, each side sends one offer, when it first wants the rail or gets the other's offer, so
//! it does not matter who starts. Each then connects its queue pair and says so, and probes the rail
//! once the other has said so too. Frames take the first rail that answers. A further rail is made
//! only for a long message, or if the one before it does not answer.

use super::inflow::Inflow;
use super::outflow::Outflow;
use super::rail::{Rail, Step};
use super::{Route, Verbs};
use crate::{Flush, Loss, Nanos, Refusal, Transport};
use std::collections::VecDeque;
use unisono_uapi::verbs::{LETTER_MARK, Letter, QueueAddress, RAILS};
use unisono_uapi::{Rank, control};

/// A letter with such a text fits the smallest datagram, and so stays in order with the others.
const LONGEST_TEXT: usize = 200;

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// No rail has answered yet.
    #[default]
    Opening,
    Open,
    /// It has failed for this reason, which is reported at that time.
    Failed(String, Nanos),
}

/// All that is kept for a peer once either side has made contact.
#[derive(Debug, Default)]
pub struct Connection {
    pub stage: Stage,
    pub rails: [Option<Rail>; RAILS],
    /// A rail is tried once.
    pub is_tried: [bool; RAILS],
    /// The rail that carries this side's packets, once it is open.
    pub lead: usize,
    /// What became of the rails that are gone.
    pub causes: Vec<String>,
    pub outflow: Outflow,
    pub inflow: Inflow,
    /// Loans with pieces still to be asked for.
    pub fetches: VecDeque<u32>,
}

impl Connection {
    /// Whether it, or one of its rails, is still being made.
    pub fn is_calling(&self) -> bool {
        self.stage == Stage::Opening || self.rails.iter().flatten().any(|it| it.step < Step::Probed)
    }
}

/// `text`, cut to what a letter holds.
pub fn brief(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_TEXT)].replace(char::is_control, " ")
}

impl Verbs {
    /// Makes this side's end of a rail to `peer` and offers it, unless that has been tried.
    #[cold]
    pub(super) fn call(&mut self, peer: Rank, index: usize) {
        let state = &mut self.peers[peer.index()];
        let Some(pair) = state.pairs.get(index).filter(|_| state.route == Route::Rdma) else {
            return;
        };
        let connection = state.connection.get_or_insert_with(|| {
            self.connected.push(peer);
            Box::default()
        });
        if matches!(connection.stage, Stage::Failed(..))
            || std::mem::replace(&mut connection.is_tried[index], true)
        {
            return;
        }
        let port = &mut self.ports[usize::from(pair.port)];
        let end = match port.make_pair() {
            Ok(made) => {
                port.owners.insert(made.address.number, (peer, index));
                Ok(connection.rails[index].insert(Rail::new(made, pair.port.into())).pair.address)
            }
            Err(error) => {
                self.troubled.push(peer);
                Err(brief(connection.causes.push_mut(format!("{}: {error}", port.name()))))
            }
        };
        self.unsettle(peer);
        self.tell(peer, &Letter::Offer(index as u8, end));
    }

    pub(super) fn unsettle(&mut self, peer: Rank) {
        if !self.unsettled.contains(&peer) {
            self.unsettled.push(peer);
        }
    }

    pub(super) fn tell(&mut self, peer: Rank, letter: &Letter) {
        self.letters.push_back((peer, [&LETTER_MARK[..], &control::encode(letter)].concat()));
        self.is_net_busy = true;
        self.send_letters();
    }

    pub(super) fn send_letters(&mut self) {
        let mut full = Vec::new();
        self.letters.retain(|(peer, letter)| {
            let must_wait = full.contains(peer)
                || self.net.send(*peer, letter.len(), |room| room.copy_from_slice(letter))
                    == Err(Refusal::Full);
            full.extend(must_wait.then_some(*peer));
            must_wait
        });
        self.net.flush(Flush::All);
    }

    /// Acts on the bytes that follow a letter's mark.
    #[cold]
    pub(super) fn hear(&mut self, peer: Rank, bytes: &[u8]) {
        self.has_news = true;
        let theirs = |why: String| format!("on its side, {}", brief(&why));
        match control::decode::<Letter>(bytes).ok().flatten().map(|(letter, _)| letter) {
            Some(Letter::Offer(index, end)) if usize::from(index) < RAILS => {
                self.call(peer, index.into());
                self.connect(peer, index.into(), end.map_err(theirs));
            }
            Some(Letter::Ready(index, outcome)) if usize::from(index) < RAILS => {
                let rail = self.peers[peer.index()].rail(index.into());
                let Some(rail) = rail.filter(|it| it.step == Step::Connected) else { return };
                rail.step = Step::Probed;
                outcome.unwrap_or_else(|why| rail.failure = Some(theirs(why)));
                if rail.failure.is_some() || !rail.probe(&mut self.chain) {
                    self.troubled.push(peer);
                }
            }
            Some(Letter::Failed(why)) => {
                match self.peers[peer.index()].connection.as_mut().map(|it| &mut it.stage) {
                    // It is there to answer, so nothing is left to wait for.
                    Some(Stage::Failed(_, report_at)) => *report_at = 0,
                    Some(_) => self.fail(peer, theirs(why), 0),
                    None => self.lost.push((peer, Loss::Broken(theirs(why)))),
                }
            }
            _ => {
                self.lost.push((peer, Loss::Broken("it sent a letter that makes no sense".into())))
            }
        }
    }

    fn connect(&mut self, peer: Rank, index: usize, end: Result<QueueAddress, String>) {
        let state = &mut self.peers[peer.index()];
        let Some(pair) = state.pairs.get(index).copied() else { return };
        if state.rail(index).is_none() {
            // The peer waits for an answer, and starts no timer before it has one.
            return self.tell(peer, &Letter::Ready(index as u8, Err("its end has failed".into())));
        }
        let Some(rail) = state.rail(index).filter(|it| it.step == Step::Offered) else { return };
        let found = &self.ports[rail.port].found;
        let gid_index = found.gid_indices[usize::from(pair.gid)];
        let path = pair.path(found.number, gid_index, &self.options, self.net.host_timeout());
        let outcome = end.and_then(|end| rail.pair.connect(end, path).map_err(|it| it.to_string()));
        rail.step = Step::Connected;
        if let Err(why) = &outcome {
            rail.failure = Some(why.clone());
            self.troubled.push(peer);
        }
        self.tell(peer, &Letter::Ready(index as u8, outcome.map_err(|why| brief(&why))));
    }
}
