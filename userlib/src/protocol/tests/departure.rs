//! What a peer leaves behind.

use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode, Region, Ripeness};
use crate::{Any, Context, Error, Gone, Label, Rank, Tag};
use unisono_uapi::frame::EAGER_LIMIT;

const SENDER: Rank = Rank(0);
const READER: Rank = Rank(1);

#[test]
fn a_mailbox_gets_a_prefix_of_the_letters_of_a_sender_that_dies() {
    static BYTES: [u8; EAGER_LIMIT + 1] = [0; EAGER_LIMIT + 1];
    let label = |mailbox| Label::new(Context::MAILBOXES, Tag(mailbox));
    for (is_being_fetched, is_replaced) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let (mut sender, mut reader) = (Engine::of(SENDER), Engine::of(READER));
        [1, 2].into_iter().for_each(|mailbox| reader.core.office.open(Tag(mailbox)));
        let post = |sender: &mut Engine<_>, mailbox, len| {
            let (key, letter) = (Key::new(READER, label(mailbox)), Region::of(&BYTES[..len]));
            // SAFETY: the bytes are static.
            unsafe { sender.start_send(key, letter, Mode::Standard) };
        };
        for (mailbox, len) in [(1, 10), (1, BYTES.len()), (1, 11), (2, 12)] {
            post(&mut sender, mailbox, len);
        }
        reader.hear(SENDER, sender.sent_frames());
        let pattern = |mailbox| Pattern::new(Any.into(), label(mailbox).into());
        if is_being_fetched {
            let first = reader.core.find(pattern(1)).unwrap();
            let long = reader.core.find_past(first, pattern(1), &[]).unwrap();
            assert!(matches!(reader.core.ripen(long), Ok(Ripeness::Coming)));
        }
        reader.peer_left(SENDER, Gone::Died);
        if is_replaced {
            let mut successor = Engine::of(SENDER);
            reader.peer_came(SENDER, 100);
            post(&mut successor, 1, 13);
            reader.hear(SENDER, successor.sent_frames());
        }
        let mut lengths_in = |mailbox| {
            let mut lengths = Vec::new();
            while let Some(slot) = reader.core.find(pattern(mailbox)) {
                if let Ripeness::Whole = reader.core.ripen(slot).unwrap() {
                    lengths.push(reader.core.status_at(slot).bytes);
                    reader.core.take_whole(slot);
                }
            }
            lengths
        };
        assert_eq!(lengths_in(1), [10, 13][..1 + usize::from(is_replaced)]);
        assert_eq!(lengths_in(2), [12]);
    }
}

#[test]
fn in_a_named_job_an_end_that_nobody_explains_fails_a_wildcard_wait() {
    const SECOND: u64 = 1_000_000_000;
    for (word, is_replaced) in [(None, false), (Some(Gone::Closed), false), (None, true)] {
        let (mut reader, any) = (Engine::of(READER), Pattern::new(Any.into(), Any.into()));
        reader.core.is_open = true;
        reader.peer_left(SENDER, Gone::Disconnected);
        [1, 5].into_iter().for_each(|time| reader.core.settle_doubts(time * SECOND));
        assert!(reader.core.doom(any, true).is_none());
        let is_unexplained = word.is_none() && !is_replaced;
        word.into_iter().for_each(|cause| reader.peer_left(SENDER, cause));
        if is_replaced {
            reader.peer_came(SENDER, 100);
        }
        reader.core.settle_doubts(6 * SECOND);
        let names_it =
            matches!(reader.core.doom(any, true), Some(Error::PeerGone { rank: SENDER, .. }));
        assert_eq!(names_it, is_unexplained);
    }
}
