//! Coordinated checkpoints: every rank's state, and the messages in flight, as of one moment.
//!
//! ```no_run
//! use unisono::checkpoint::Registry;
//!
//! struct Work { step: u64, cells: Vec<f64> }
//!
//! let endpoint = unisono::init()?;
//! let mut work = Work { step: 0, cells: vec![0.0; 1000] };
//! let mut checkpoints = Registry::<Work>::new()
//!     .value("step", |work| &mut work.step)
//!     .vec("cells", |work| &mut work.cells)
//!     .open(&endpoint, &mut work)?;
//! while work.step < 1000 {
//!     work.step += 1;
//!     checkpoints.checkpoint(&mut work)?;
//! }
//! checkpoints.finish()?;
//! # Ok::<(), unisono::Error>(())
//! ```

mod accord;
mod fault;
mod file;
mod piece;
mod registry;
mod resume;
mod shelf;

pub use fault::{Cause, Fault};
pub use registry::Registry;

use crate::{Endpoint, Result};
use accord::Accord;
use file::Writer;
use piece::Piece;
use shelf::{Shelf, Stage};
use std::borrow::Cow;
use std::io;
use unisono_uapi::checkpoint::Head;

/// A rank's hold on its job's checkpoints, from [`Registry::open`]. Dropping it leaves them on disk.
#[derive(Debug)]
pub struct Checkpoints<'e, S> {
    registry: Registry<S>,
    accord: Accord<'e>,
    piece: Piece,
    shelf: Shelf,
    launch: u64,
    /// The highest number used, even if by a checkpoint that failed.
    latest: u64,
    /// The checkpoints that are kept, oldest first.
    whole: Vec<u64>,
    most_kept: usize,
    resumed_from: Option<u64>,
}

impl<'e, S> Checkpoints<'e, S> {
    /// The number of the checkpoint that this run began with, unless it began afresh.
    pub fn resumed_from(&self) -> Option<u64> {
        self.resumed_from
    }

    /// Saves `state`, which it does not change, and the messages that have been sent to this rank
    /// and not yet received. Every rank calls it, and it returns the checkpoint's number once that
    /// is whole on disk.
    ///
    /// After [`Error::Checkpoint`](crate::Error::Checkpoint), which all ranks get alike, the earlier
    /// checkpoints and the messages are as they were, and the job can go on and try again.
    pub fn checkpoint(&mut self, state: &mut S) -> Result<u64> {
        self.latest += 1;
        let number = self.latest;
        let prepared = self.accord.come_to_rest()?.and_then(|()| self.prepare(number, state));
        match self.accord.agree(prepared) {
            Ok(()) => {}
            // After any other error, some rank may have heard that all are ready, and committed.
            Err(error @ crate::Error::Checkpoint(_)) => {
                self.shelf.retain(|other, _| other != number);
                return Err(error);
            }
            Err(error) => return Err(error),
        }
        self.accord.agree(self.shelf.restage([number], Stage::Committed))?;
        self.whole.push(number);
        self.whole.drain(..self.whole.len().saturating_sub(self.most_kept));
        self.shelf.retain(|number, _| self.whole.contains(&number));
        Ok(number)
    }

    /// Deletes the checkpoints of a job that has done its work, so that the next run starts afresh.
    /// Every rank calls it, once its results are safe. Checkpoints that are opened after this are
    /// those of the next piece of work, and are kept apart.
    pub fn finish(self) -> Result<()> {
        let files = self.accord.agree(self.shelf.files())?;
        let committed = files.iter().filter(|(_, stage)| *stage == Stage::Committed).map(|it| it.0);
        // A job that is killed in here leaves its last checkpoint whole, or none.
        self.accord.agree(self.shelf.restage(committed, Stage::Partial))?;
        self.shelf.remove();
        self.piece.finish();
        Ok(())
    }

    fn endpoint(&self) -> &'e Endpoint {
        self.accord.group.endpoint()
    }

    fn prepare(&self, number: u64, state: &mut S) -> Result<(), Cause> {
        let endpoint = self.endpoint();
        if let Some(from) = endpoint.visit().core.unread_mail() {
            return Err(Cause::UnreadMail { from });
        }
        let (parts, encoded) = self.registry.survey(state)?;
        let head = Head {
            number,
            launch: self.launch,
            size: endpoint.size(),
            rank: endpoint.rank().0,
            is_big_endian: cfg!(target_endian = "big"),
            identity: self.registry.identity.clone(),
            parts,
        };
        self.shelf.prepare(number, |file| {
            let mut writer = Writer::begin(file, &head)?;
            for (index, encoded) in encoded.into_iter().enumerate() {
                let bytes = encoded.map_or_else(|| self.registry.bytes(index, state), Cow::Owned);
                if bytes.len() as u64 != head.parts[index].bytes {
                    return Err(io::Error::other("a part changed its length as it was saved"));
                }
                writer.section(&bytes)?;
            }
            writer.end(&endpoint.visit().core.queued_messages())
        })
    }
}
