//! The waits at locks and semaphores. Like a futex, a word is taken and given directly while nobody
//! waits, and its owner keeps the queue of those who do.

use super::answering::Reply;
use super::serving::Export;
use crate::Gone;
use crate::protocol::Core;
use crate::protocol::inbound::{Verdict, require};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use unisono_uapi::Rank;
use unisono_uapi::segment::word::{self, QUEUED, SHARED};
use unisono_uapi::segment::{MOST_WAITS, Request, Status, Want};
use zerocopy::TryFromBytes;

#[derive(Clone, Copy, Debug)]
pub struct Waiter {
    rank: Rank,
    code: u32,
    want: Want,
    may_wait: bool,
}

pub type Queue = VecDeque<Waiter>;

impl Export {
    fn word(&self, offset: u64) -> Result<&AtomicU64, Status> {
        let place =
            self.store.at(offset, size_of::<u64>()).ok_or(Status::OutOfRange)?.cast::<u64>();
        // SAFETY: the word is aligned, and lies in memory that lasts as long as the export.
        place.is_aligned().then(|| unsafe { AtomicU64::from_ptr(place) }).ok_or(Status::BadWord)
    }

    /// The users that its waiters may depend on.
    pub(super) fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.users.iter().copied().take_while(|_| !self.queues.is_empty())
    }
}

fn want_of(request: &Request) -> Option<Want> {
    Want::try_read_from_bytes(&[request.unit]).ok()
}

impl Core {
    pub(super) fn serve_take(&mut self, rank: Rank, request: &Request) -> Verdict {
        let (id, offset, code) = (request.segment.get(), request.offset.get(), request.code.get());
        let want = want_of(request).ok_or("it asked a segment for something unknown")?;
        let waits = &mut self.segments.channel(rank).waits;
        *waits += 1;
        require(*waits <= MOST_WAITS, "it has over 4,096 waits at locks and semaphores")?;
        let waiter = Waiter { rank, code, want, may_wait: request.len.get() != 0 };
        let Some(export) = self.segments.exports.get_mut(&id) else {
            self.dismiss(waiter, Status::Closed, self.rank);
            return Ok(());
        };
        export.users.extend((rank != self.rank).then_some(rank));
        export.queues.entry(offset).or_default().push_back(waiter);
        self.examine_queue(id, offset);
        Ok(())
    }

    pub(super) fn serve_give(&mut self, rank: Rank, request: &Request) -> Result<(), Status> {
        let (id, offset) = (request.segment.get(), request.offset.get());
        let (want, holder) = (want_of(request).ok_or(Status::BadWord)?, self.holder_word(rank));
        let word = self.segments.exports.get(&id).ok_or(Status::Closed)?.word(offset)?;
        word.try_update(SeqCst, SeqCst, |bits| word::give(bits, want, holder, request.code.get()))
            .map_err(|_| Status::BadWord)?;
        self.examine_queue(id, offset);
        Ok(())
    }

    pub(super) fn cancel_take(&mut self, rank: Rank, request: &Request) {
        let (id, offset) = (request.segment.get(), request.offset.get());
        let queue = self.segments.exports.get_mut(&id).and_then(|it| it.queues.get_mut(&offset));
        let is_it = |it: &&mut Waiter| (it.rank, it.code) == (rank, request.code.get());
        queue.into_iter().flatten().filter(is_it).for_each(|waiter| waiter.may_wait = false);
        self.examine_queue(id, offset);
    }

    fn dismiss(&mut self, waiter: Waiter, status: Status, named: Rank) {
        let waits = &mut self.segments.channel(waiter.rank).waits;
        *waits = waits.saturating_sub(1);
        self.reply(waiter.rank, Reply::Verdict(waiter.code, status, named));
    }

    /// Gives a word's waiters what is to be had, oldest first, and ends the waits that are hopeless.
    pub fn examine_queue(&mut self, id: u64, offset: u64) {
        let Some(export) = self.segments.exports.get_mut(&id) else { return };
        let mut queue = export.queues.remove(&offset).unwrap_or_default();
        let (export, mut ended) = (&self.segments.exports[&id], Vec::new());
        match export.word(offset) {
            Err(status) => ended.extend(queue.drain(..).map(|it| (it, status, self.rank))),
            Ok(_) if queue.is_empty() => return,
            Ok(word) => {
                // From here on, whoever frees something says so.
                word.fetch_or(QUEUED, SeqCst);
                let mut is_first = true;
                queue.retain(|&waiter| {
                    let verdict = self.judge(export, word, waiter, is_first);
                    ended.extend(verdict.map(|(status, named)| (waiter, status, named)));
                    is_first &= verdict.is_some();
                    verdict.is_none()
                });
                if queue.is_empty() {
                    word.fetch_and(!QUEUED, SeqCst);
                }
            }
        }
        let Some(export) = self.segments.exports.get_mut(&id) else { return };
        export.queues.extend((!queue.is_empty()).then_some((offset, queue)));
        if ended.iter().any(|(it, status, _)| (it.want, *status) == (Want::Permit, Status::Lost)) {
            export.untold_failure = None;
        }
        ended.into_iter().for_each(|(waiter, status, named)| self.dismiss(waiter, status, named));
    }

    /// How a wait ends, if it ends now. Sharers pass those who wait, as holders may depend on them.
    fn judge(
        &self,
        export: &Export,
        word: &AtomicU64,
        Waiter { rank, want, may_wait, .. }: Waiter,
        is_first: bool,
    ) -> Option<(Status, Rank)> {
        let holder = self.holder_word(rank);
        let may_take = is_first || want == Want::Shared;
        let mut heir_of = None;
        let take = |bits: u64| {
            heir_of =
                word::rank_of(bits).filter(|&it| want != Want::Permit && self.has_left(it, bits));
            word::take(if heir_of.is_some() { QUEUED } else { bits }, want, holder)
                .filter(|_| may_take)
        };
        let Err(bits) = word.try_update(SeqCst, SeqCst, take) else {
            return Some(heir_of.map_or((Status::Done, rank), |dead| (Status::Inherited, dead)));
        };
        let is_free_or_held = bits == QUEUED
            || word::rank_of(bits).is_some_and(|holder| holder.index() < self.peers.len());
        let lost = match (want, bits & SHARED != 0) {
            (Want::Permit, false) => export.untold_failure.filter(|_| may_wait),
            (Want::Exclusive, true) if word::is_shared(bits) => export.departed,
            _ if bits & !QUEUED == holder => return Some((Status::Deadlock, rank)),
            (_, false) if is_free_or_held => word::rank_of(bits).filter(|&it| self.is_cut_off(it)),
            _ => return Some((Status::BadWord, rank)),
        };
        lost.map(|lost| (Status::Lost, lost)).or((!may_wait).then_some((Status::Busy, rank)))
    }

    /// Whether the process that wrote `bits` into a lock as `rank` is gone.
    fn has_left(&self, rank: Rank, bits: u64) -> bool {
        let peer = self.peers.get(rank.index());
        peer.is_some_and(|peer| {
            peer.gone.is_some() && !self.is_cut_off(rank)
                || self.holder_word(rank) != bits & !QUEUED
        })
    }

    /// Whether `rank` is out of touch, and yet may live on and use what it has mapped. Its locks
    /// cannot be passed on, and it could not say that it has freed one.
    fn is_cut_off(&self, rank: Rank) -> bool {
        matches!(self.peers[rank.index()].gone, Some(Gone::Broken(_)))
            && self.segments.mappers.contains(&rank)
    }

    pub(super) fn dismiss_waiters(&mut self, id: u64) {
        let queues = self.segments.exports.get_mut(&id).map(|it| std::mem::take(&mut it.queues));
        for waiter in queues.into_iter().flatten().flat_map(|(_, queue)| queue) {
            self.dismiss(waiter, Status::Closed, self.rank);
        }
    }

    /// Looks at every queue anew, as `rank` may have held its word, or freed it without saying so.
    pub(super) fn lose_user(&mut self, rank: Rank, is_new_failure: bool) {
        let mut words = Vec::new();
        for (&id, export) in &mut self.segments.exports {
            if export.users.contains(&rank) {
                export.departed = Some(rank);
                export.untold_failure = export.untold_failure.or(is_new_failure.then_some(rank));
            }
            let offsets: Vec<_> = export.queues.keys().copied().collect();
            for offset in offsets {
                let queue = export.queues.entry(offset).or_default();
                queue.retain(|waiter| waiter.rank != rank);
                if queue.is_empty() {
                    _ = export.word(offset).map(|word| word.fetch_and(!QUEUED, SeqCst));
                }
                words.push((id, offset));
            }
        }
        words.into_iter().for_each(|(id, offset)| self.examine_queue(id, offset));
    }
}
