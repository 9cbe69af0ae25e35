//! Idle connections that show whether a peer's host, and its process, are still there.
//!
//! The peer's kernel answers their keepalives even while the rank is stopped, and closes them when
//! it ends. They carry no data, so a full window never slows the keepalives down.
//! Through gateways, each hop has keepalives of its own, and a gateway ends a tether whose next hop
//! has gone silent.

use super::door::{Door, Failure, Redial};
use super::socket::{self, Role, Watcher};
use crate::Nanos;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use unisono_uapi::Rank;
use unisono_uapi::stream::{FOR_TETHER, PING, THROUGH, VACANT};

/// A tether this silent is replaced, as the kernel would back off for ever longer.
const STALE: Nanos = 2_000_000_000;
const LONGEST_PAUSE: Nanos = 250_000_000;
/// The pause for a way that fails while another holds.
const LONGEST_SPARE_PAUSE: Nanos = 5_000_000_000;
/// The most of one peer's own tethers that are kept.
const MOST_ACCEPTED: usize = 16;

/// What the tethers to a peer show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    /// None has got through.
    Nothing,
    /// One holds.
    Held {
        /// How long ago the peer's kernel last answered.
        silence: Nanos,
    },
    /// This process has no descriptor for one.
    Exhausted,
    /// Every address has refused the call.
    Vacant,
    /// An address that once accepted now refuses.
    Abandoned,
}

/// What the tethers to a peer show, and whether the rank has run since the last look.
#[derive(Clone, Copy, Debug)]
pub struct TetherState {
    /// The state of the connections.
    pub holding: Holding,
    /// Whether a ping has been echoed.
    pub has_echoed: bool,
}

#[derive(Debug, Default)]
struct Line {
    socket: Option<OwnedFd>,
    has_held: bool,
    /// Only a gateway is known to have accepted it.
    is_halfway: bool,
    is_vacant: bool,
    is_exhausted: bool,
    awaits_echo: bool,
}

/// The tethers with one peer.
#[derive(Debug)]
pub struct Tethers {
    /// One for each of the peer's addresses.
    lines: Box<[Line]>,
    redial: Redial,
    accepted: Vec<OwnedFd>,
    has_echoed: bool,
    is_relayed: bool,
}

impl Tethers {
    pub fn new(ways: usize, is_relayed: bool) -> Self {
        let (lines, redial) = ((0..ways).map(|_| Line::default()).collect(), Redial::new(ways));
        Self { lines, redial, accepted: Vec::new(), has_echoed: false, is_relayed }
    }

    /// Dials the ways that hold no tether, and with `ping` asks for an echo on the others.
    pub fn keep_up(&mut self, peer: Rank, ping: bool, door: &mut Door, watcher: &Watcher) {
        for way in 0..self.lines.len() {
            let line = &mut self.lines[way];
            let Some(socket) = &line.socket else { continue };
            if socket::silence(socket) > STALE {
                self.on_failure(way, Failure::Other, watcher);
            } else if ping && !line.awaits_echo {
                line.awaits_echo = socket::send(socket, &[PING]).is_ok();
            }
        }
        self.redial
            .take_due(crate::now())
            .for_each(|way| door.dial(peer, FOR_TETHER, way, watcher));
    }

    pub fn on_open(&mut self, peer: Rank, way: Option<usize>, socket: OwnedFd, watcher: &Watcher) {
        watcher.change(&socket, Role::Tether(peer), false);
        // Without keepalives it grows stale, and is replaced.
        let _ = socket::keep_alive(&socket);
        match way {
            Some(way) => {
                let (socket, is_halfway) = (Some(socket), self.is_relayed);
                self.lines[way] =
                    Line { socket, has_held: !is_halfway, is_halfway, ..Line::default() }
            }
            None => self.accepted.push(socket),
        }
        if self.accepted.len() > MOST_ACCEPTED {
            watcher.close(&self.accepted.remove(0));
        }
    }

    pub fn on_failure(&mut self, way: usize, failure: Failure, watcher: &Watcher) {
        let line = &mut self.lines[way];
        let was_open = line.socket.take().inspect(|socket| watcher.close(socket)).is_some();
        // A gateway that refuses the call says nothing of the peer.
        line.is_vacant = failure == Failure::Vacant && (was_open || !self.is_relayed);
        line.is_exhausted = matches!(failure, Failure::Exhausted(_));
        let is_spare = self.lines.iter().any(|line| line.socket.is_some());
        self.redial.release(way, if is_spare { LONGEST_SPARE_PAUSE } else { LONGEST_PAUSE });
    }

    pub fn on_ready(&mut self, fd: RawFd, watcher: &Watcher) {
        let mut bytes = [0; 16];
        let is_it = |socket: &OwnedFd| socket.as_raw_fd() == fd;
        if let Some(index) = self.accepted.iter().position(is_it) {
            let socket = &self.accepted[index];
            if socket::recv(socket, &mut bytes)
                .and_then(|len| socket::send(socket, &bytes[..len]))
                .is_err()
            {
                watcher.close(&self.accepted.swap_remove(index));
            }
        } else if let Some(way) =
            self.lines.iter().position(|line| line.socket.as_ref().is_some_and(is_it))
        {
            let line = &mut self.lines[way];
            match line.socket.as_ref().map(|socket| socket::recv(socket, &mut bytes)) {
                Some(Ok(0)) => {}
                // Another endpoint has the port. If this line ever led to ours, it has gone.
                Some(Ok(len)) if bytes[..len].contains(&VACANT) => {
                    line.has_held = false;
                    self.on_failure(way, Failure::Vacant, watcher);
                }
                Some(Ok(len)) => {
                    line.is_halfway &= !bytes[..len].contains(&THROUGH);
                    let has_echoed = bytes[..len].contains(&PING);
                    line.awaits_echo &= !has_echoed;
                    self.has_echoed |= has_echoed;
                }
                _ => {
                    // A gateway that cannot go on ends every call, and must not be called without pause.
                    let had_held = !line.is_halfway;
                    self.on_failure(way, Failure::Other, watcher);
                    if had_held {
                        self.redial.hurry();
                    }
                }
            }
        }
    }

    pub fn state(&mut self) -> TetherState {
        let holding = self.lines.iter().filter(|line| !line.is_halfway);
        let silence = holding.filter_map(|line| line.socket.as_ref()).map(socket::silence).min();
        let holding = match silence {
            Some(silence) => Holding::Held { silence },
            None if self.lines.iter().any(|line| line.has_held && line.is_vacant) => {
                Holding::Abandoned
            }
            None if self.lines.iter().all(|line| line.is_vacant) => Holding::Vacant,
            None if self.lines.iter().any(|line| line.is_exhausted) => Holding::Exhausted,
            None => Holding::Nothing,
        };
        TetherState { holding, has_echoed: std::mem::take(&mut self.has_echoed) }
    }

    pub fn close(self, watcher: &Watcher) {
        let dialled = self.lines.iter().filter_map(|line| line.socket.as_ref());
        dialled.chain(&self.accepted).for_each(|socket| watcher.close(socket));
    }
}
