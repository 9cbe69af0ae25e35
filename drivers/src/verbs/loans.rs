//! Rendezvous: the receiver reads the sender's buffer straight into its own.
//!
//! While the device may reach a buffer, that buffer is on loan. A sender's key is that of a region
//! registered for the transfer, or of a window onto a library buffer's lasting region. Either opens
//! the offered bytes alone, and is dead before the loan ends.

use super::Verbs;
use super::ibv::sys::*;
use super::ibv::{Region, Window};
use super::rail::Work;
use crate::{Direction, Lent};
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::verbs::{Keys, RAILS};

/// A rail takes the next piece when it has finished one, so a faster rail takes more of them.
const PIECE_BYTES: usize = 256 << 10;
/// This much is on its way on each rail, and is what a short packet may have to wait behind.
const READS_PER_RAIL: usize = 4;
/// Unmatched sends pin no more than this many buffers. Later ones are sent when asked for.
const MOST_LOANS: usize = 1024;
/// The mlx5 provider refuses to bind more.
const LONGEST_WINDOW: usize = 1 << 31;
const MOST_SPARE_WINDOWS: usize = 8;

/// What a loan holds on one rail.
#[derive(Debug)]
struct Hold {
    window: Option<Window>,
    region: Arc<Region>,
}

/// The peer's buffer, and what is still to be asked for.
#[derive(Debug)]
struct Fetch {
    address: u64,
    keys: Keys,
    /// Only a segment is written to.
    direction: Direction,
    unasked: Vec<Range<usize>>,
}

#[derive(Debug)]
pub struct Loan {
    peer: Rank,
    address: u64,
    len: usize,
    holds: [Option<Hold>; RAILS],
    /// Its requests that are posted, or in a rail's backlog.
    unfinished: usize,
    /// `None` for a buffer on offer.
    fetch: Option<Fetch>,
    is_recalled: bool,
}

impl Loan {
    fn new(peer: Rank, memory: Lent<'_>, fetch: Option<Fetch>) -> Self {
        let (address, len) = (memory.start.expose_provenance() as u64, memory.len);
        Self {
            peer,
            address,
            len,
            holds: Default::default(),
            unfinished: 0,
            fetch,
            is_recalled: false,
        }
    }

    fn is_held(&self) -> bool {
        self.holds.iter().any(Option::is_some)
    }

    /// Whether it has nothing more to post.
    fn is_spent(&self) -> bool {
        self.is_recalled
            || !self.is_held()
            || self.fetch.as_ref().is_some_and(|it| it.unasked.is_empty())
    }

    fn location(&self) -> Location {
        let key = |hold: &Hold| hold.window.as_ref().map_or(hold.region.remote_key, |it| it.key);
        let keys: Keys = self.holds.each_ref().map(|hold| hold.as_ref().map_or(0, key).into());
        Location { segment: zerocopy::transmute!(keys), offset: self.address.into() }
    }

    /// The next piece of up to `most` bytes for the rail with this index, and its request.
    fn next_read(
        &mut self,
        rail: usize,
        most: usize,
    ) -> Option<(Range<usize>, ibv_send_wr, ibv_sge)> {
        let fetch = self.fetch.as_mut().filter(|_| !self.is_recalled)?;
        let lkey = self.holds[rail].as_ref()?.region.local_key;
        let Range { start, end } = fetch.unasked.pop()?;
        let piece = start..end.min(start + most);
        fetch.unasked.extend((piece.end < end).then_some(piece.end..end));
        self.unfinished += 1;
        let request = ibv_send_wr {
            opcode: match fetch.direction {
                Direction::Read => IBV_WR_RDMA_READ,
                Direction::Write => IBV_WR_RDMA_WRITE,
            },
            remote_addr: fetch.address.wrapping_add(start as u64),
            rkey: fetch.keys[rail].get(),
            ..Default::default()
        };
        let span = ibv_sge { addr: self.address + start as u64, length: piece.len() as u32, lkey };
        Some((piece, request, span))
    }
}

impl Verbs {
    /// Gives `loan` a hold on each usable rail that `is_wanted`, and keeps it if it got any.
    ///
    /// # Safety
    /// As for [`Transport::expose`](crate::Transport::expose) or `fetch`.
    unsafe fn lend(
        &mut self,
        id: u32,
        mut loan: Loan,
        memory: Lent<'_>,
        is_wanted: impl Fn(usize) -> bool,
    ) -> bool {
        let peer = loan.peer;
        if self.peers[peer.index()].open().is_some() {
            (0..RAILS).for_each(|index| self.call(peer, index));
        }
        let Some(connection) = self.peers[peer.index()].open() else { return false };
        let mut refusal = None;
        for (index, rail) in connection.rails.iter_mut().enumerate() {
            let Some(rail) = rail.as_mut().filter(|it| it.is_usable() && is_wanted(index)) else {
                continue;
            };
            let port = &self.ports[rail.port];
            let (device, is_offer) = (&port.found.device, loan.fetch.is_none());
            let may_last = !is_offer || device.has_windows() && memory.len <= LONGEST_WINDOW;
            let lasting =
                may_last.then(|| self.pins.lasting(&self.ports, rail.port, memory)).flatten();
            let lasting = lasting.and_then(|region| {
                let window = || rail.spare_windows.pop().or_else(|| Window::new(device));
                Some(Hold { window: if is_offer { Some({ window }()?) } else { None }, region })
            });
            let access = match loan.fetch.as_ref().map(|fetch| fetch.direction) {
                None => IBV_ACCESS_REMOTE_READ,
                Some(Direction::Read) => IBV_ACCESS_LOCAL_WRITE,
                Some(Direction::Write) => 0,
            };
            loan.holds[index] = lasting.or_else(|| {
                // SAFETY: the caller's promise.
                let region = unsafe { self.pins.once(port, memory, access) };
                Some(Hold { window: None, region: region.map_err(|it| refusal = Some(it)).ok()? })
            });
            if loan.holds[index].as_ref().is_some_and(|hold| hold.window.is_some()) {
                rail.backlog.push_back(Work::Bind(id));
                loan.unfinished += 1;
            }
        }
        if !loan.is_held() {
            if let Some(why) = refusal.filter(|_| !std::mem::replace(&mut self.has_copied, true)) {
                self.notices
                    .push(format!("copying long messages, not reading them by RDMA: {why}"));
            }
            return false;
        }
        connection.fetches.extend(loan.fetch.is_some().then_some(id));
        self.loans.insert(id, loan);
        self.advance_loans(peer);
        true
    }

    /// # Safety
    /// As for [`Transport::expose`](crate::Transport::expose).
    pub(super) unsafe fn offer(
        &mut self,
        peer: Rank,
        id: u32,
        memory: Lent<'_>,
    ) -> Option<Poll<Location>> {
        if !self.loans.contains_key(&id) {
            if self.loans.len() >= MOST_LOANS {
                return None;
            }
            // SAFETY: the caller's promise.
            unsafe { self.lend(id, Loan::new(peer, memory, None), memory, |_| true) }
                .then_some(())?;
        }
        // A key may leave by another queue pair only once its bind has completed: ibv_bind_mw(3).
        let loan = self.loans.get(&id)?;
        Some(if loan.unfinished == 0 { Poll::Ready(loan.location()) } else { Poll::Pending })
    }

    /// # Safety
    /// As for [`Transport::fetch`](crate::Transport::fetch) or `reach`.
    pub(super) unsafe fn start_transfer(
        &mut self,
        peer: Rank,
        id: u32,
        there: Location,
        here: Lent<'_>,
        direction: Direction,
    ) -> bool {
        let keys: Keys = zerocopy::transmute!(there.segment);
        let fetch = Fetch {
            address: there.offset.get(),
            keys,
            direction,
            unasked: std::iter::once(0..here.len).collect(),
        };
        // SAFETY: the caller's promise.
        unsafe { self.lend(id, Loan::new(peer, here, Some(fetch)), here, |rail| keys[rail] != 0) }
    }

    pub(super) fn recall_loan(&mut self, id: u32) {
        let Some(loan) = self.loans.get_mut(&id).filter(|loan| !loan.is_recalled) else { return };
        loan.is_recalled = true;
        let peer = loan.peer;
        for (index, hold) in loan.holds.iter().enumerate() {
            if let Some(Hold { window: Some(_), .. }) = hold
                && let Some(rail) = self.peers[peer.index()].rail(index)
            {
                rail.backlog.push_back(Work::Invalidate(id));
                loan.unfinished += 1;
            }
        }
        self.end_if_done(id);
        self.advance_loans(peer);
    }

    /// Posts what the loans with `peer` have waiting, as far as there is room.
    pub(super) fn advance_loans(&mut self, peer: Rank) {
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        for (index, rail) in connection.rails.iter_mut().enumerate() {
            let Some(rail) = rail else { continue };
            while rail.room() > 0
                && let Some(work) = rail.backlog.pop_front()
            {
                let (Work::Bind(id) | Work::Invalidate(id)) = work else { continue };
                let Some(Loan { holds, address, len, .. }) = self.loans.get_mut(&id) else {
                    continue;
                };
                let Some(Hold { window: Some(window), region }) = &mut holds[index] else {
                    continue;
                };
                let request = match work {
                    Work::Bind(_) => window.bind(region, *address, *len),
                    _ => window.invalidate(),
                };
                rail.stage(&mut self.chain, work, request, ibv_sge::default());
                // SAFETY: the loan keeps the window and its region. Each goes alone, as the next
                // request for the same window would change what the provider reads of it.
                if !unsafe { rail.post(&mut self.chain) } {
                    self.troubled.push(peer);
                }
            }
        }
        // The rails take pieces in turn.
        for quota in 1..=READS_PER_RAIL {
            for (index, rail) in connection.rails.iter_mut().enumerate() {
                let Some(rail) = rail.as_mut().filter(|it| it.reads < quota && it.room() > 0)
                else {
                    continue;
                };
                let most = PIECE_BYTES.min(self.ports[rail.port].found.longest_message).max(1);
                let next = |&id: &u32| Some((id, self.loans.get_mut(&id)?.next_read(index, most)?));
                let Some((id, (piece, request, span))) = connection.fetches.iter().find_map(next)
                else {
                    continue;
                };
                rail.reads += 1;
                rail.stage(&mut self.chain, Work::Read(id, piece), request, span);
                // SAFETY: the loan lasts until the read is done, or its queue pair destroyed.
                if !unsafe { rail.post(&mut self.chain) } {
                    self.troubled.push(peer);
                }
            }
        }
        connection.fetches.retain(|id| self.loans.get(id).is_some_and(|loan| !loan.is_spent()));
    }

    /// Takes note that a loan's request on this rail is done, or that it never will be.
    pub(super) fn on_loan_work(&mut self, peer: Rank, index: usize, work: Work, is_done: bool) {
        let (Work::Read(id, _) | Work::Bind(id) | Work::Invalidate(id)) = work else { return };
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        let Some(loan) = self.loans.get_mut(&id) else { return };
        loan.unfinished -= 1;
        match (work, connection.rails[index].as_mut().filter(|_| is_done), &mut loan.fetch) {
            (Work::Read(_, piece), Some(rail), Some(Fetch { direction: Direction::Write, .. })) => {
                rail.reads -= 1;
                self.chain.counters.bytes_written += piece.len() as u64;
            }
            (Work::Read(_, piece), Some(rail), _) => {
                rail.reads -= 1;
                rail.bytes_read += piece.len() as u64;
                self.chain.counters.bytes_read += piece.len() as u64;
            }
            (Work::Read(_, piece), None, Some(fetch)) => {
                fetch.unasked.push(piece);
                if !connection.fetches.contains(&id) {
                    connection.fetches.push_front(id);
                }
            }
            (Work::Invalidate(_), Some(rail), _)
                if rail.spare_windows.len() < MOST_SPARE_WINDOWS =>
            {
                rail.spare_windows.extend(loan.holds[index].take().and_then(|hold| hold.window));
            }
            _ => {}
        }
        self.end_if_done(id);
    }

    /// Unbinds the windows of a halted rail, as a queue pair cannot be destroyed under one.
    pub(super) fn drop_windows(&mut self, peer: Rank, index: usize) {
        let theirs = self.loans.values_mut().filter(|loan| loan.peer == peer);
        theirs.filter_map(|loan| loan.holds[index].as_mut()).for_each(|hold| hold.window = None);
    }

    /// Lets go of all that is held on a rail that has been closed.
    pub(super) fn drop_holds(&mut self, peer: Rank, index: usize) {
        let theirs = self.loans.iter_mut().filter(|(_, loan)| loan.peer == peer);
        let ids: Vec<_> =
            theirs.filter_map(|(&id, loan)| loan.holds[index].take().map(|_| id)).collect();
        ids.into_iter().for_each(|id| self.end_if_done(id));
    }

    fn end_if_done(&mut self, id: u32) {
        if self.loans.get(&id).is_some_and(|loan| loan.unfinished == 0 && loan.is_spent())
            && let Some(loan) = self.loans.remove(&id)
        {
            self.returned.push((id, loan.fetch.is_some_and(|it| it.unasked.is_empty())));
            // The id may be another loan's by the next look at this list.
            if let Some(connection) = &mut self.peers[loan.peer.index()].connection {
                connection.fetches.retain(|&other| other != id);
            }
        }
    }
}
