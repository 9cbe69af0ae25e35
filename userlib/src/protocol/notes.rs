//! Group notes as frames: cutting them up on the way out, and joining them on the way in.

use super::outbound::put_header;
use super::peer::Peer;
use super::{Core, Engine};
use crate::matching::{Key, Pattern};
use crate::rounds::{Fate, Letter};
use crate::{Any, Error, Gone, Label};
use std::collections::BTreeMap;
use unisono_drivers::module::{Fault, Outlet};
use unisono_drivers::{Flush, Nanos, Transport};
use unisono_uapi::frame::{Kind, Lead};
use unisono_uapi::group::{Head, MAX_NOTE_BYTES, Topic};
use unisono_uapi::{Context, Rank};
use zerocopy::FromBytes;

/// The most that waits for one peer, with short notes counted as longer so that they stay few.
const MOST_UNSENT_BYTES: usize = 64 << 20;
const LEAST_LETTER_BYTES: usize = 512;
const MOST_SPENT_TAGS: usize = 1024;
const LEAD_BYTES: usize = size_of::<Lead>();

impl From<&Gone> for Fate {
    fn from(cause: &Gone) -> Self {
        match cause {
            Gone::Died => Self::Died,
            Gone::Disconnected => Self::Unsure,
            Gone::Closed | Gone::Broken(_) => Self::Lost,
        }
    }
}

impl Core {
    /// Takes the peers from `size` on for modules in daemons, and returns them.
    pub(crate) fn count_as_daemons_from(&mut self, size: u32) -> Vec<Rank> {
        (self.size, self.others_alive) = (size, size as usize - usize::from(self.rank.0 < size));
        if self.is_guest() {
            self.peers[size as usize..self.rank.index()].fill_with(Peer::vacant);
            return Vec::new();
        }
        // So that each of their frames is looked at.
        self.peers[size as usize..].iter_mut().for_each(|daemon| daemon.is_orderly = false);
        if self.rank.0 >= size {
            self.switchboard.start_serving();
        }
        (size..self.peers.len() as u32).map(Rank).collect()
    }

    /// Tells `members` that this rank has given up on a group's operation, and from now on discards
    /// the messages that they send for it.
    pub(crate) fn quit(
        &mut self,
        group: u64,
        operation: u64,
        label: Label,
        members: impl Iterator<Item = Rank>,
    ) {
        for member in members.filter(|&member| member != self.rank) {
            self.switchboard.mail.emit(member, Head::new(Topic::Abort, group, 0, operation), &[]);
        }
        self.spent_tags.truncate(MOST_SPENT_TAGS - 1);
        self.spent_tags.push_front(label.tag);
        while self.discard_next(Pattern::new(Any.into(), label.into())) {}
    }

    /// Discards the oldest message that `pattern` accepts. Returns whether there was one.
    pub(crate) fn discard_next(&mut self, pattern: Pattern) -> bool {
        let message = self.find(pattern).map(|slot| self.claim(slot));
        message.map(|message| self.discard(message)).is_some()
    }

    #[inline]
    pub(super) fn is_spent(&self, key: Key) -> bool {
        key.context == Context::GROUPS && self.spent_tags.contains(&key.tag)
    }

    /// The error of a group that has lost `rank`, which this rank may not have noticed itself.
    pub fn lost_member(&self, rank: Rank) -> Error {
        match self.peers.get(rank.index()).filter(|peer| peer.gone.is_some()) {
            Some(_) => self.gone_error(rank),
            None => {
                let cause = Gone::Broken("the group has lost touch with it".into());
                Error::PeerGone {
                    rank: if self.is_rank(rank) { self.blame(rank) } else { rank },
                    cause,
                }
            }
        }
    }

    pub(super) fn on_note(&mut self, rank: Rank, lead: Lead, frame: &[u8]) -> Result<(), Fault> {
        let (is_last, begun) = (lead.sequence() == 0, &mut self.peers[rank.index()].note);
        let joined;
        let note = if is_last && begun.is_empty() {
            frame
        } else {
            begun.extend_from_slice(&frame[if begun.is_empty() { 0 } else { LEAD_BYTES }..]);
            if begun.len() > MAX_NOTE_BYTES {
                return Err("it sent a group note of over 8 MiB");
            } else if !is_last {
                return Ok(());
            }
            joined = std::mem::take(begun);
            &joined
        };
        let (head, body) =
            Head::read_from_prefix(note).map_err(|_| "it sent a frame that is cut short")?;
        if head.topic() == Some(Topic::Names) {
            return self.names.take_note(rank, body);
        }
        self.switchboard.hear(rank, head, body);
        self.has_group_work = true;
        Ok(())
    }
}

impl<T: Transport> Engine<T> {
    /// Sends the notes that fit, each peer's in order. Returns whether any frame left.
    pub(crate) fn emit_notes(&mut self, how: Flush) -> bool {
        while let Some((rank, fault)) = self.core.switchboard.faults.pop() {
            self.core.broken(rank, fault);
        }
        self.answer_echoes();
        let (mut blocked, mut has_moved) = (BTreeMap::<Rank, usize>::new(), false);
        for _ in 0..self.core.switchboard.mail.letters.len() {
            let Some(mut letter) = self.core.switchboard.mail.letters.pop_front() else { break };
            let is_gone = self.core.peers.get(letter.to.index()).is_none_or(|it| it.gone.is_some());
            while !is_gone && !blocked.contains_key(&letter.to) && letter.sent < letter.bytes.len()
            {
                match self.emit_fragment(&mut letter) {
                    Some(()) => has_moved = true,
                    None => _ = blocked.insert(letter.to, 0),
                }
            }
            if is_gone || letter.sent == letter.bytes.len() {
                self.core.switchboard.mail.recycle(letter);
            } else {
                *blocked.entry(letter.to).or_default() +=
                    letter.bytes.len().max(LEAST_LETTER_BYTES);
                self.core.switchboard.mail.letters.push_back(letter);
            }
        }
        for (rank, _) in blocked.into_iter().filter(|&(_, bytes)| bytes > MOST_UNSENT_BYTES) {
            self.core.broken(rank, "it has left over 64 MiB of group notes unread");
        }
        self.transport.flush(how);
        has_moved
    }

    /// Asks `peer` for its clock.
    pub fn ask_echo(&mut self, peer: Rank, number: u64) {
        self.core.switchboard.mail.emit(peer, Head::new(Topic::Echo, 0, 0, number), &[]);
        self.core.has_group_work = true;
        self.emit_notes(Flush::All);
    }

    /// Once it has come, `peer`'s clock, or `None` if `peer` is gone.
    pub fn answer_to_echo(&mut self, peer: Rank, number: u64) -> Option<Option<Nanos>> {
        self.core.awaited = Some(Pattern::new(peer.into(), Any.within(Context::GROUPS)));
        match self.core.switchboard.answer {
            Some((answered, clock)) if answered == number => Some(Some(clock)),
            _ => self.core.peers[peer.index()].gone.as_ref().map(|_| None),
        }
    }

    /// Makes progress for the sake of a group operation, which looks at each note as it comes.
    #[inline]
    pub fn progress_for_group(&mut self) -> bool {
        self.take_frames(None, |core| core.switchboard.has_mail()) | self.pump(Flush::All)
    }

    /// Fragments fit the quickest lane as it is now, so all take that one and keep their order.
    fn emit_fragment(&mut self, letter: &mut Letter) -> Option<()> {
        if let Some(segment) = &letter.segment {
            self.transport.share(letter.to, segment).ok()?;
        }
        let start = letter.sent.max(LEAD_BYTES);
        let longest = self.transport.best_frame(letter.to, 0) - LEAD_BYTES;
        let end = letter.bytes.len().min(start + longest);
        let lead = Lead::new(Kind::Group, (end < letter.bytes.len()).into());
        let fill =
            |frame: &mut [u8]| put_header(frame, lead).copy_from_slice(&letter.bytes[start..end]);
        self.transport.send(letter.to, LEAD_BYTES + end - start, fill).ok()?;
        letter.sent = end;
        Some(())
    }

    /// An answer waits for the peer's earlier notes, so that one that never reads piles up nothing.
    fn answer_echoes(&mut self) {
        let switchboard = &mut self.core.switchboard;
        if switchboard.echoes.is_empty() {
            return;
        }
        let (mail, clock) = (&mut switchboard.mail, self.transport.now().to_le_bytes());
        switchboard.echoes.retain(|&peer, &mut number| {
            let must_wait = mail.letters.iter().any(|letter| letter.to == peer);
            if !must_wait {
                mail.emit(peer, Head::new(Topic::Answer, 0, 0, number), &clock);
            }
            must_wait
        });
    }
}
