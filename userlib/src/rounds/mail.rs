//! Notes on their way out, and notes that have come before their group or epoch.

use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use unisono_drivers::module::{Fault, Outlet};
use unisono_drivers::shm::Segment;
use unisono_uapi::Rank;
use unisono_uapi::group::Head;
use zerocopy::IntoBytes;

const MOST_SPARES: usize = 64;
const LARGEST_SPARE: usize = 16 << 10;
/// The most that is kept for groups that this rank has yet to make.
const MOST_EARLY_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Letter {
    pub to: Rank,
    /// The whole note, of which `sent` bytes have left.
    pub bytes: Vec<u8>,
    pub sent: usize,
    /// What the receiver must have before it.
    pub segment: Option<Arc<Segment>>,
}

#[derive(Debug, Default)]
pub struct Mail {
    pub letters: VecDeque<Letter>,
    spares: Vec<Vec<u8>>,
}

impl Mail {
    /// Has the receiver of the last letter get `segment` before it.
    pub fn enclose(&mut self, segment: Option<Arc<Segment>>) {
        if let Some(letter) = self.letters.back_mut() {
            letter.segment = segment;
        }
    }

    pub fn recycle(&mut self, Letter { mut bytes, .. }: Letter) {
        if self.spares.len() < MOST_SPARES && bytes.capacity() <= LARGEST_SPARE {
            bytes.clear();
            self.spares.push(bytes);
        }
    }
}

impl Outlet for Mail {
    #[inline]
    fn emit(&mut self, to: Rank, head: Head, body: &[u8]) {
        let mut bytes = self.spares.pop().unwrap_or_default();
        bytes.extend_from_slice(head.as_bytes());
        bytes.extend_from_slice(body);
        self.letters.push_back(Letter { to, bytes, sent: 0, segment: None });
    }
}

pub type Note = (Rank, Head, Vec<u8>);

#[derive(Debug, Default)]
pub struct Early {
    notes: HashMap<u64, Vec<Note>>,
    bytes: usize,
}

impl Early {
    pub fn keep(&mut self, from: Rank, head: Head, body: &[u8]) -> Result<(), Fault> {
        if self.bytes + size_of::<Note>() + body.len() > MOST_EARLY_BYTES {
            return Err("it sent over 64 MiB for groups that this rank has not made");
        }
        self.bytes += size_of::<Note>() + body.len();
        self.notes.entry(head.group.get()).or_default().push((from, head, body.into()));
        Ok(())
    }

    pub fn take(&mut self, group: u64) -> Vec<Note> {
        let notes = self.notes.remove(&group).unwrap_or_default();
        self.bytes -= notes.iter().map(|note| size_of::<Note>() + note.2.len()).sum::<usize>();
        notes
    }
}
