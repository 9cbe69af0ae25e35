//! Which mailboxes and requests are open here, so that mail for any other never piles up.

use super::Core;
use super::op::{Mode, Op, OpId, Region, State};
use super::peer::Outgoing;
use super::waiting::Claimed;
use crate::matching::{Key, Pattern};
use crate::{Any, Label};
use foldhash::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use unisono_uapi::mailbox::{Purpose, bounce_for};
use unisono_uapi::{Context, Rank, Tag};

/// So many of the latest unsent messages to a peer are searched for the same bounce.
const SEARCHED_SENDS: usize = 64;

#[derive(Debug, Default)]
pub struct Office {
    /// The number that the last tag was made from. It starts at random, so that the tags of a
    /// rank's earlier holders are not used again.
    pub latest: Option<u64>,
    open: HashSet<Tag>,
    /// For each mailbox that this rank has an address of, whether it has bounced a post.
    has_gone: HashMap<(Rank, Tag), Weak<AtomicBool>>,
}

impl Office {
    /// Takes mail for `tag` from now on.
    #[inline]
    pub fn open(&mut self, tag: Tag) {
        self.open.insert(tag);
    }

    /// A flag that is raised once the mailbox is known to have gone.
    pub fn follow(&mut self, rank: Rank, tag: Tag) -> Arc<AtomicBool> {
        if self.has_gone.len() == self.has_gone.capacity() {
            self.has_gone.retain(|_, flag| flag.strong_count() > 0);
            self.has_gone.reserve(self.has_gone.len());
        }
        let known = self.has_gone.entry((rank, tag)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let flag = Arc::default();
            *known = Arc::downgrade(&flag);
            flag
        })
    }
}

impl Core {
    #[inline]
    pub(super) fn is_undeliverable(&self, key: Key) -> bool {
        key.context == Context::MAILBOXES && !self.office.open.contains(&key.tag)
    }

    /// Discards a message that no open mailbox or request is for, or acts on a bounce.
    #[cold]
    pub(super) fn turn_away(&mut self, message: Claimed) {
        let key = message.key;
        match Purpose::of(key.tag) {
            Purpose::Mailbox => self.bounce(key),
            Purpose::Ticket => {}
            Purpose::Bounce(tag) => self.note_gone(key.peer, tag),
        }
        self.discard(message);
    }

    fn note_gone(&mut self, rank: Rank, tag: Tag) {
        if let Some(flag) = self.office.has_gone.get(&(rank, tag)).and_then(Weak::upgrade) {
            self.interests.upheavals += u64::from(!flag.swap(true, Relaxed));
        }
    }

    /// Tells the sender of a post that its mailbox has gone.
    fn bounce(&mut self, key: Key) {
        let (peer, key) = (&self.peers[key.peer.index()], Key { tag: bounce_for(key.tag), ..key });
        let is_bounce = |outgoing: &&Outgoing| match outgoing {
            Outgoing::Send(id) => self.ops[*id as usize].key == key,
            Outgoing::Retract(..) => false,
        };
        let unsent = peer.outbox.iter().rev().take(SEARCHED_SENDS).find(is_bounce);
        if peer.gone.is_some() || unsent.is_some() || peer.open_sends >= peer.max_unmatched {
            return;
        }
        let op = Op::new(State::Queued, key, Region::of::<u8>(&[]), Some(Mode::Standard));
        let id = self.ops.insert(Op { is_orphan: true, ..op }) as OpId;
        let peer = self.busy_peer(key.peer);
        peer.open_sends += 1;
        peer.outbox.push_back(Outgoing::Send(id));
    }

    /// Takes no more mail for `tag`, and turns away what waits.
    #[inline]
    pub fn close_tag(&mut self, tag: Tag) {
        self.office.open.remove(&tag);
        let pattern = Pattern::new(Any.into(), Label::new(Context::MAILBOXES, tag).into());
        while let Some(slot) = self.find(pattern) {
            let message = self.claim(slot);
            self.turn_away(message);
        }
    }

    /// Why `count` more sends to `rank` would be too many, if so.
    #[inline]
    pub fn check_room(&self, rank: Rank, count: usize) -> crate::Result<()> {
        match self.peers.get(rank.index()).filter(|peer| peer.gone.is_none()) {
            Some(peer) if peer.open_sends as usize + count > peer.max_unmatched as usize => {
                Err(crate::Error::TooManyUnmatched { rank, limit: peer.max_unmatched })
            }
            _ => Ok(()),
        }
    }

    /// How many processes have held `rank`, counting the first before it has come.
    #[inline]
    pub fn holder_of(&self, rank: Rank) -> u32 {
        self.peers.get(rank.index()).map_or(1, |peer| peer.holders.max(1))
    }

    /// Why `rank` can answer nothing that was sent to its `holder`, if so.
    #[inline]
    pub fn loss_of(&self, rank: Rank, holder: u32) -> Option<crate::Error> {
        let is_gone = self.peers.get(rank.index())?.gone.is_some();
        (is_gone || self.holder_of(rank) != holder).then(|| self.gone_error(rank))
    }
}
