//! Joining a job that Slurm or Hydra started, through their process management interface.
//!
//! There are two rounds, one for the plan and one for the cards. In each, rank 0 gets every rank's
//! entry and puts back one packed answer, so that no other rank makes a request for each peer.

mod launcher;
mod table;

use crate::{Error, Result};
use serde::{Serialize, de::DeserializeOwned};
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use table::Table;
use unisono_drivers::{random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, Plan};
use unisono_uapi::launch::HostId;

/// A rank that has the plan, and owes the others its card.
pub struct Session {
    /// Present while the others wait for this rank in the second round.
    table: Option<Table>,
    rank: Rank,
    size: u32,
}

impl Session {
    /// Learns the plan, unless this process was started by itself.
    pub fn open() -> Result<Option<(Self, Plan)>> {
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        let offer = launcher::detect(|name| std::env::var(name).ok()).map_err(Error::Join)?;
        let Some(launcher::Offer { descriptor, rank, size }) = offer else { return Ok(None) };
        if HAS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(Error::Join(format!(
                "rank {rank} has joined once already: a rank calls `init` once, in one process"
            )));
        }
        let mut table = Table::open(descriptor).map_err(failure)?;
        let (host, secret) = (unix::this_host(), random()?);
        let plan: Plan = round(&mut table, "plan", rank, size, host.as_ref().ok(), |hosts| {
            Plan::new(secret, HostId::number(&hosts))
        })
        .map_err(|error| host.err().map_or(error, Error::Io))?;
        if plan.host_of.len() != size as usize {
            return Err(Error::Join(format!("rank 0 and rank {rank} differ in PMI_SIZE")));
        }
        Ok(Some((Self { table: Some(table), rank, size }, plan)))
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// Gives this rank's card for every rank's.
    pub fn trade(mut self, card: Card) -> Result<Vec<Card>> {
        self.finish(Some(&card))
    }

    fn finish(&mut self, card: Option<&Card>) -> Result<Vec<Card>> {
        let Some(mut table) = self.table.take() else { return Ok(Vec::new()) };
        let cards = round(&mut table, "cards", self.rank, self.size, card, |cards| cards);
        finalize_at_exit(table);
        cards.and_then(|cards: Vec<Card>| match cards.len() == self.size as usize {
            true => Ok(cards),
            false => Err(Error::Join("rank 0's list of the ranks makes no sense".into())),
        })
    }
}

impl Drop for Session {
    /// A rank that could not open its devices still takes part, or Slurm would keep the others waiting.
    fn drop(&mut self) {
        let _ = self.finish(None);
    }
}

fn failure(error: io::Error) -> Error {
    Error::Join(format!("talking PMI to the launcher failed: {error}"))
}

/// Gives every rank what `combine`, in rank 0, makes of all ranks' entries. A rank with no entry
/// has failed, and so has the round.
fn round<Entry: Serialize + DeserializeOwned, Answer: Serialize + DeserializeOwned>(
    table: &mut Table,
    name: &str,
    rank: Rank,
    size: u32,
    entry: Option<&Entry>,
    combine: impl FnOnce(Vec<Entry>) -> Answer,
) -> Result<Answer> {
    table.put(&format!("{name}-of-{rank}"), &entry).map_err(failure)?;
    table.barrier().map_err(failure)?;
    if rank == Rank(0) {
        let entry_of = |rank| match table.get(&format!("{name}-of-{rank}")) {
            Ok(Some(entry)) => Ok(entry),
            Ok(None) => Err(format!("rank {rank} failed before it had joined")),
            Err(error) => Err(format!("rank 0 cannot read rank {rank}'s entry: {error}")),
        };
        let entries: Result<_, String> = (0..size).map(entry_of).collect();
        table.put(name, &entries.map(combine)).map_err(failure)?;
    }
    table.barrier().map_err(failure)?;
    table.get::<Result<Answer, String>>(name).map_err(failure)?.map_err(Error::Join)
}

/// While the table is open, Hydra ends the whole job if this process is killed.
fn finalize_at_exit(table: Table) {
    static OPEN: Mutex<Option<(u32, Table)>> = Mutex::new(None);
    extern "C" fn finalize() {
        let open = OPEN.try_lock().ok().and_then(|mut open| open.take());
        // A forked child exits through here too.
        if let Some((_, table)) = open.filter(|(owner, _)| *owner == std::process::id()) {
            table.finalize();
        }
    }
    if let Ok(mut open) = OPEN.lock() {
        *open = Some((std::process::id(), table));
    }
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(finalize) };
}
