//! A user's side: from accesses to requests, and from answers back to the caller.

use super::channel::{Access, Channel, Flight};
use super::{Wait, may_carry};
use crate::protocol::inbound::{Verdict, require, split};
use crate::protocol::outbound::put_header;
use crate::protocol::{Core, Engine};
use crate::segment::Fault;
use crate::{Error, Result};
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::{Kind, Lead, Location};
use unisono_uapi::segment::*;
use zerocopy::TryFromBytes;
use zerocopy::little_endian::U32;

const HEAD: usize = size_of::<Request>();
/// Beside a put this long, the answer that a flush would ask for costs nothing.
const ALWAYS_ANSWERED_FROM: usize = 4 << 10;

/// A point in the accesses to one owner, which have or have not come that far.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(crate) owner: Rank,
    pub(crate) count: u64,
    /// The accesses must be done, and not only have left.
    pub(crate) is_for_answer: bool,
}

impl<T: Transport> Engine<T> {
    /// Starts an access. Its ticket passes once the caller's memory is free again.
    ///
    /// # Safety
    /// Until then the access's input must be valid for reads, and its output for writes.
    #[inline]
    pub unsafe fn start_access(&mut self, owner: Rank, mut access: Access) -> Result<Ticket> {
        if self.core.peers[owner.index()].gone.is_some() {
            return Err(self.core.gone_error(owner));
        }
        let is_for_answer = access.fetches();
        let is_staged = self.transport.reaches_memory(owner) && self.route(owner, &mut access);
        let count = self.core.enqueue(owner, access);
        self.pump(if is_for_answer { Flush::All } else { Flush::UnlessBurst });
        if self.transport.wants_poll() {
            self.progress(Flush::UnlessBurst);
        }
        Ok(Ticket { owner, count: if is_staged { 0 } else { count }, is_for_answer })
    }

    /// Has the owner say when `ticket`'s accesses are done.
    #[inline]
    pub fn cover(&mut self, Ticket { owner, count, .. }: Ticket) {
        let channel = self.core.segments.channel(owner);
        channel.cover(count);
        if !channel.queue.is_empty() {
            self.core.busy_peer(owner);
            self.pump(Flush::All);
        }
    }

    /// [Covers](Self::cover) the puts and updates to all owners, but for one. Returns their tickets.
    #[inline]
    pub fn cover_all(&mut self, except: Option<Rank>) -> Vec<Ticket> {
        let super::Segments { unsettled, channels, .. } = &mut *self.core.segments;
        let mut tickets = Vec::new();
        unsettled.retain(|&owner| {
            let Some(channel) = channels.get_mut(&owner) else { return false };
            channel.is_listed = !channel.is_done();
            if channel.done < channel.written && Some(owner) != except {
                tickets.push(Ticket { owner, count: channel.written, is_for_answer: true });
            }
            channel.is_listed
        });
        tickets.iter().for_each(|&ticket| self.cover(ticket));
        tickets
    }

    /// Makes progress until there is none to be made, or `is_enough`.
    #[inline]
    pub fn progress_until(&mut self, is_enough: impl Fn(&Core) -> bool) -> bool {
        self.take_frames(None, is_enough) | self.pump(Flush::All)
    }

    /// Sends the next piece of the oldest access.
    #[inline]
    pub(super) fn emit_access(&mut self, rank: Rank, bulk_left: &mut usize) -> Option<bool> {
        let channel = self.core.segments.channels.get_mut(&rank)?;
        let is_alone = channel.queue.len() == 1;
        let access = channel.queue.front_mut()?;
        // The device and the owner take turns, as neither keeps order with the other.
        if access.there.is_some() {
            return channel.flights.is_empty().then(|| self.lend_access(rank))?;
        } else if !channel.lent.is_empty() {
            return None;
        }
        let (left, operands) = (access.len - access.moved, usize::from(access.operands));
        let room = match operands {
            0 => LONGEST_PIECE,
            _ => LONGEST_PIECE.min(self.transport.best_frame(rank, access.len) - HEAD),
        };
        let len = if left <= room { left } else { room - room % usize::from(access.unit) };
        let (payload, missing) = (len * operands, if access.fetches() { len } else { 0 });
        let cost = cost_of(payload + missing);
        if channel.cost + cost > WINDOW {
            return None;
        } else if !may_carry(payload, bulk_left) {
            return Some(false);
        }
        // A lone put asks at once, so that a flush after it needs no request of its own.
        let ends_access = len == left;
        let is_lone = is_alone && (channel.asked == 0 || access.len >= ALWAYS_ANSWERED_FROM);
        let is_asked = missing > 0
            || channel.unasked + cost >= WINDOW / 4
            || ends_access && (access.wants_answer || is_lone);

        let peer = &mut self.core.peers[rank.index()];
        let offset = access.offset.wrapping_add(access.moved as u64);
        let (lead, Access { verb, unit, segment, code, .. }) =
            (Lead::new(Kind::Segment, peer.next_out), &*access);
        let header = move || Request {
            lead,
            verb: *verb as u8,
            wants_answer: is_asked.into(),
            unit: *unit,
            reserved: 0,
            segment: (*segment).into(),
            offset: offset.into(),
            len: (len as u32).into(),
            code: (*code).into(),
        };
        let input = access.input.span().after(access.moved * operands);
        let sent = if input.layout.is_none() && payload >= ALWAYS_ANSWERED_FROM {
            // SAFETY: `start_access`'s contract.
            let tail = unsafe { std::slice::from_raw_parts(input.start, payload) };
            self.transport.send_with_tail(rank, HEAD, |head| _ = put_header(head, header()), tail)
        } else {
            // SAFETY: as above.
            let fill = |frame: &mut [u8]| unsafe { input.load(put_header(frame, header())) };
            self.transport.send(rank, HEAD + payload, fill)
        };
        if sent.is_err() {
            return Some(false);
        }
        peer.next_out = peer.next_out.wrapping_add(1);
        channel.flights.push_back(Flight {
            view: access.view,
            offset,
            len: len as u32,
            cost: cost as u32,
            output: access.output.after(access.moved),
            missing: missing as u32,
            is_asked,
            ends_access,
        });
        access.moved += len;
        channel.cost += cost;
        channel.asked += u32::from(is_asked);
        channel.unasked = if is_asked { 0 } else { channel.unasked + cost };
        if ends_access {
            channel.queue.pop_front();
            channel.sent += 1;
            channel.covered = channel.covered.max(if is_asked { channel.sent } else { 0 });
        }
        Some(true)
    }
}

impl Core {
    /// Queues an access for a peer that is not gone. Returns how many have been, with it.
    #[inline]
    pub(super) fn enqueue(&mut self, owner: Rank, access: Access) -> u64 {
        self.busy_peer(owner);
        let channel = self.segments.channels.entry(owner).or_default();
        channel.push(access);
        if !std::mem::replace(&mut channel.is_listed, true) {
            self.segments.unsettled.push(owner);
        }
        channel.started
    }

    /// The ticket of all accesses to `owner` so far.
    #[inline]
    pub fn latest_ticket(&self, owner: Rank) -> Ticket {
        let count = self.segments.channels.get(&owner).map_or(0, |channel| channel.started);
        Ticket { owner, count, is_for_answer: true }
    }

    #[inline]
    pub fn has_passed(&self, Ticket { owner, count, is_for_answer }: Ticket) -> bool {
        let reached = |channel: &Channel| if is_for_answer { channel.done } else { channel.sent };
        self.segments.channels.get(&owner).is_none_or(|channel| reached(channel) >= count)
    }

    /// Makes ready for the verdict on a `Take`, and returns the code that it must have.
    pub fn add_wait(&mut self, owner: Rank, undo: Access) -> u32 {
        self.segments.waits.insert(Wait { owner, undo, is_given_up: false, verdict: None }) as u32
    }

    pub fn verdict(&self, wait: u32) -> Option<(Status, Rank)> {
        self.segments.waits[wait as usize].verdict
    }

    /// Ends a wait. If it was asked for and has no verdict yet, whatever it wins is given back.
    pub fn end_wait(&mut self, code: u32, is_asked: bool) {
        let wait = &mut self.segments.waits[code as usize];
        if wait.verdict.is_some() || !is_asked {
            return drop(self.segments.waits.remove(code as usize));
        }
        wait.is_given_up = true;
        let (owner, Access { segment, offset, .. }) = (wait.owner, &wait.undo);
        let cancel = Access { code, ..Access::new(Verb::Cancel, 0, *segment, *offset) };
        self.enqueue(owner, cancel);
    }

    /// Whether this rank may hold this lock, and be about to give it back.
    pub fn has_given_up_wait(&self, segment: u64, offset: u64) -> bool {
        let mut waits = self.segments.waits.iter().map(|(_, wait)| wait);
        waits.any(|it| it.is_given_up && (it.undo.segment, it.undo.offset) == (segment, offset))
    }

    pub(super) fn on_answer(&mut self, rank: Rank, verb: Verb, frame: &[u8]) -> Verdict {
        let (answer, payload) = split::<Answer>(frame)?;
        let status = Status::try_read_from_bytes(&[answer.status]).ok();
        let (status, number) = (status.ok_or("it sent an unknown status")?, answer.number.get());
        match verb {
            Verb::Answer => return self.on_result(rank, number, status, payload),
            Verb::Verdict => return self.on_verdict(rank, number, status, payload),
            Verb::Keys => {
                let (location, _) = split::<Location>(payload)?;
                self.segments
                    .channel(rank)
                    .keys
                    .entry(number)
                    .and_modify(|it| *it = Some(location));
            }
            _ if self.segments.channel(rank).keys.remove(&number).is_none() => {}
            _ => _ = self.enqueue(rank, Access::new(Verb::DropKeys, 0, number, 0)),
        }
        Ok(())
    }

    #[inline]
    fn on_result(&mut self, rank: Rank, number: u64, status: Status, bytes: &[u8]) -> Verdict {
        const UNASKED: &str = "it answered a request that was not waiting for that";
        let channel = self.segments.channel(rank);
        let earlier = number.wrapping_sub(channel.oldest);
        require(earlier < channel.flights.len() as u64, UNASKED)?;
        for _ in 0..earlier {
            require(channel.flights[0].missing == 0, UNASKED)?;
            channel.land();
        }
        let flight = &mut channel.flights[0];
        require(bytes.len() <= flight.missing as usize, UNASKED)?;
        // SAFETY: `start_access`'s contract, as the access is not done, and the length was checked.
        unsafe { flight.output.store(bytes) };
        flight.output = flight.output.after(bytes.len());
        flight.missing -= bytes.len() as u32;
        let Flight { view, offset, len, missing, .. } = *flight;
        if missing == 0 || status != Status::Done {
            channel.land();
        }
        if !channel.queue.is_empty() {
            self.busy_peer(rank);
        }
        if status != Status::Done {
            self.segments.fail(view, Fault::of_status(status, rank, offset, len as usize).into());
        }
        Ok(())
    }

    fn on_verdict(&mut self, rank: Rank, code: u64, status: Status, payload: &[u8]) -> Verdict {
        let (named, _) = split::<U32>(payload)?;
        let wait = self.segments.waits.get_mut(code as usize);
        let wait = wait.filter(|wait| wait.owner == rank && wait.verdict.is_none());
        let wait = wait.ok_or("it ended a wait that does not exist")?;
        wait.verdict = Some((status, Rank(named.get())));
        if wait.is_given_up {
            let mut undo = self.segments.waits.remove(code as usize).undo;
            if matches!(status, Status::Done | Status::Inherited) {
                // An inherited lock is abandoned again, so that the next holder is warned.
                undo.code = u32::from(status == Status::Done);
                self.enqueue(rank, undo);
            }
        }
        Ok(())
    }

    /// Fails the accesses to a peer that is gone, and forgets what it had asked.
    pub(super) fn abandon_channel(&mut self, rank: Rank) {
        let Some(channel) = self.segments.channels.get_mut(&rank) else { return };
        let Channel { queue, lent, flights, started, sent, done, is_listed, .. } =
            std::mem::take(channel);
        let mut views: Vec<_> = (queue.iter().chain(lent.iter().map(|it| &it.access)))
            .map(|access| access.view)
            .chain(flights.iter().map(|flight| flight.view))
            .collect();
        views.dedup();
        // The caller's memory is not free while the device has it.
        let (sent, done) = if lent.is_empty() { (started, started) } else { (sent, done) };
        *channel = Channel {
            lent,
            started,
            sent,
            done,
            covered: started,
            is_listed,
            ..Channel::default()
        };
        for view in views {
            let error = self.gone_error(rank);
            self.segments.fail(view, error);
        }
    }

    /// The error of a wait that an owner has ended for the loss of `rank`.
    #[cold]
    pub fn lost_user(&self, rank: Rank) -> Error {
        match self.peers.get(rank.index()).filter(|peer| peer.gone.is_some()) {
            Some(_) => self.gone_error(rank),
            None => Error::PeerGone { rank, cause: crate::Gone::Disconnected },
        }
    }

    /// Why `owner`'s segment is closed.
    #[cold]
    pub fn closed_error(&self, owner: Rank) -> Error {
        match self.peers[owner.index()].gone {
            Some(_) => self.gone_error(owner),
            None => Fault::Closed(owner).into(),
        }
    }
}
