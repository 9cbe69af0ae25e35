//! Keeps apart the pieces of work that one program opens and finishes in turn.
//!
//! After a restart it does the finished pieces again, and must not give them a later one's state.

use crate::Endpoint;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// How many pieces each endpoint has finished in each directory.
static FINISHED: Mutex<BTreeMap<(u64, PathBuf), u64>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub struct Piece {
    place: (u64, PathBuf),
    earlier: u64,
}

impl Piece {
    /// The piece that `endpoint` has come to in `root`.
    pub fn current(endpoint: &Endpoint, root: &Path) -> Self {
        let place = (endpoint.shared.id, root.to_owned());
        let finished = FINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        Self { earlier: finished.get(&place).copied().unwrap_or(0), place }
    }

    /// Where its ranks' directories are.
    pub fn directory(&self) -> PathBuf {
        match self.earlier {
            0 => self.place.1.clone(),
            earlier => self.place.1.join(format!("piece-{}", earlier + 1)),
        }
    }

    pub fn finish(self) {
        if self.earlier > 0 {
            // It works for the last rank to get here.
            let _ = std::fs::remove_dir(self.directory());
        }
        let mut finished = FINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        finished.insert(self.place, self.earlier + 1);
    }
}
