//! What ranks do together for a checkpoint: bring their messages to rest, and agree on outcomes.

use super::fault::{Cause, Fault};
use crate::group::{Call, Op};
use crate::protocol::Engine;
use crate::station::{Attempt, Patience};
use crate::{Endpoint, Error, Group, Presence, Result};
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::{Context, Rank};

#[derive(Debug)]
pub struct Accord<'e> {
    /// All ranks, apart from the program's own operations.
    pub group: Group<'e>,
    marks: Vec<u32>,
}

impl<'e> Accord<'e> {
    pub fn new(endpoint: &'e Endpoint) -> Result<Self> {
        if endpoint.visit().core.is_guest() {
            return Err(Error::BadCall("a spawned rank has no part in checkpoints".into()));
        }
        let world = endpoint.world();
        let group = world.subset(u64::MAX - u64::from(Context::CHECKPOINTS.0), world.members())?;
        Ok(Self { group, marks: Vec::new() })
    }

    /// The greatest of all ranks' `numbers`, each by itself.
    pub fn greatest<const N: usize>(&self, mut numbers: [u64; N]) -> Result<[u64; N]> {
        self.group.allreduce_in_place(Op::Max, &mut numbers).map(|()| numbers)
    }

    /// The fault of the lowest rank that has one.
    pub fn first_fault(&self, own: Option<Cause>) -> Result<Option<Fault>> {
        let mut bytes = own.map(|it| postcard::to_stdvec(&it).expect("it is plain data"));
        let bid = |bytes: &Vec<u8>| u64::from(!self.group.rank().0) << 32 | bytes.len() as u64;
        let [best @ (1..)] = self.greatest([bytes.as_ref().map_or(0, bid)])? else {
            return Ok(None);
        };
        let (rank, bytes) = (Rank(!(best >> 32) as u32), bytes.get_or_insert_default());
        bytes.resize(best as u32 as usize, 0);
        self.group.broadcast(rank, bytes)?;
        let unsaid = |_| Cause::Messages("its account of what failed is malformed".into());
        Ok(Some(Fault { rank, cause: postcard::from_bytes(bytes).unwrap_or_else(unsaid) }))
    }

    /// This rank's value, if every rank has one.
    pub fn agree<T>(&self, own: Result<T, Cause>) -> Result<T> {
        let fault = self.first_fault(own.as_ref().err().cloned())?;
        let own = own.map_err(|cause| Fault { rank: self.group.rank(), cause });
        Ok(fault.map_or(own, Err)?)
    }

    /// Waits until every rank has come, and every message sent to this one is whole in its queue.
    /// That holds until the next agreement, as no rank can go on before it.
    ///
    /// The inner error is this rank's alone, and has yet to be agreed on.
    pub fn come_to_rest(&mut self) -> Result<Result<(), Cause>> {
        let endpoint = self.group.endpoint();
        let (mut markers, mut seen) = (Vec::new(), None);
        let mut outcome = endpoint.visit().send_markers(&self.marks, &mut markers);
        // Messages are fetched all the while, as a rank may be held up in sending one.
        let mut wait_until = |is_over: &mut dyn FnMut(&mut Engine<Lanes>) -> bool| {
            endpoint.visit().wait(Patience::Forever, |engine, _| {
                let has_moved = engine.progress(Flush::All);
                if let Err(error) = engine.core.take_in_arrivals(&mut seen) {
                    outcome = Err(error);
                }
                let has_moved = has_moved | engine.pump(Flush::All);
                if is_over(engine) { Attempt::Done(()) } else { Attempt::Pending(has_moved) }
            });
        };
        let mut unanswered = None::<Error>;
        wait_until(&mut |Engine { core, .. }| {
            while let Some(marker) = markers.pop_if(|marker| core.is_done(*marker)) {
                unanswered = unanswered.take().or(core.collect(marker).err());
            }
            markers.is_empty()
        });
        let barrier = self.group.start(Call::barrier());
        wait_until(&mut |engine| engine.groups().is_done(barrier.id));
        barrier.wait()?;
        wait_until(&mut |engine| !engine.core.is_fetching());
        let core = &endpoint.visit().core;
        if let Some(error) = outcome.err().or(unanswered) {
            return Ok(Err(Cause::Messages(error.to_string())));
        }
        // Its last messages may have been cut off, even if the others can still reach it.
        if let Some(rank) = endpoint.ranks().find(|&rank| core.presence(rank) == Presence::Gone) {
            return Err(core.lost_member(rank));
        }
        self.marks = core.marks();
        Ok(if core.has_open_receive() { Err(Cause::OpenReceive) } else { Ok(()) })
    }
}
