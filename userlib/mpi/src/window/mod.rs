//! Windows: a group's [segments](unisono::segment), and the state of the epochs on them.
//!
//! Each member has a segment for its memory, and a small one for its lock. A shared window's
//! memory all lies in the first member's segment, as it must be one run.

pub mod update;

use crate::abi;
use crate::args::Address;
use crate::attributes::Attributes;
use crate::collective::run;
use crate::communicator::{Communicator, new_context};
use crate::datatype::Type;
use crate::error::Result;
use crate::handler::Handler;
use crate::info::Info;
use crate::members::Members;
use crate::work::Work;
use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;
use unisono::Group;
use unisono::group::Call;
use unisono::raw::Patience;
use unisono::segment::raw::{Part, Ticket, Want};
use unisono::segment::{Segment, Segments};

/// What a segment's start is a multiple of.
pub const PAGE_BYTES: usize = 4096;
/// With so many datatypes kept for a target, the next access waits for those before it.
const MOST_KEPT: usize = 1024;
pub const NONCONTIGUOUS: &str = "alloc_shared_noncontig";

/// This process's access epoch at a target, apart from a fence's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    None,
    /// By `MPI_Win_lock_all`, and to be locked at the first access.
    Deferred,
    /// With a lock, unless the program has asserted that none is needed.
    Passive(Option<Want>),
    /// By `MPI_Win_start`.
    Started,
}

/// A member, as this process sees it.
pub struct Target {
    /// Which segment its memory lies in, and where.
    segment: usize,
    start: usize,
    pub size: usize,
    pub unit: usize,
    /// Where it hears of posts and completions.
    pub context: u32,
    pub hold: Cell<Hold>,
    /// The latest access that only reads the program's memory, and the latest that writes it.
    tickets: [Cell<Option<Ticket>>; 2],
    /// The datatypes whose layouts those may use.
    kept: RefCell<Vec<Rc<Type>>>,
}

/// The values of the predefined attributes, which the program reads through pointers.
pub struct Facts {
    pub base: Address,
    pub size: isize,
    pub unit: c_int,
    pub flavor: c_int,
}

pub struct Window {
    pub handle: Cell<abi::Win>,
    pub facts: Facts,
    pub members: Rc<Members>,
    pub rank: usize,
    pub targets: Box<[Target]>,
    data: Segments<'static>,
    locks: Segments<'static>,
    group: Group<'static>,
    /// Whether no access needs the target's library.
    pub is_all_direct: bool,
    pub is_fenced: Cell<bool>,
    pub is_all_locked: Cell<bool>,
    /// How many targets have a hold.
    pub holds: Cell<usize>,
    /// The targets of `MPI_Win_start`.
    pub started: Cell<Option<Vec<usize>>>,
    /// The receives that end the epoch of `MPI_Win_post`.
    pub exposure: Cell<Option<Work>>,
    pub name: RefCell<Vec<u8>>,
    pub hints: RefCell<Info>,
    pub handler: RefCell<Handler>,
    pub attributes: Attributes,
}

/// Where each member's memory starts in a shared window, and the length of all.
fn lay_out(sizes: impl Iterator<Item = usize>, alignment: usize) -> (Vec<usize>, usize) {
    let mut end = 0usize;
    let place = |size| {
        let start = end.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        end = start.saturating_add(size);
        start
    };
    (sizes.map(place).collect(), end)
}

impl Window {
    /// Every member calls it. `facts` has the base only of memory that is the program's.
    pub fn new(comm: &Communicator, mut facts: Facts, hints: Info) -> Result<Self> {
        let (group, size) = (comm.group.duplicate(), facts.size as usize);
        let is_apart = hints.get(NONCONTIGUOUS) == Some(b"true");
        let card = [size, facts.unit as usize, new_context()? as usize, is_apart.into()];
        let mut cards = vec![[0; 4]; comm.local.len()];
        run(&group, Call::allgather(&[card], &mut cards))?;
        let is_shared = facts.flavor == abi::WIN_FLAVOR_SHARED;
        let alignment = if cards.iter().all(|card| card[3] != 0) { PAGE_BYTES } else { 1 };
        let (starts, total) = lay_out(cards.iter().map(|card| card[0]), alignment);
        let part = match facts.flavor {
            abi::WIN_FLAVOR_CREATE => Part::Lent(facts.base.0, size),
            abi::WIN_FLAVOR_DYNAMIC => Part::Attached,
            _ if is_shared => Part::New(if comm.rank == 0 { total } else { 0 }),
            _ => Part::New(size),
        };
        // SAFETY: the program leaves its memory to the window until all members have freed that.
        let data = unsafe { group.segments_of(part) }?;
        let locks = group.segments(size_of::<u64>())?;
        let is_direct = |segment: &Segment<'_>| segment.is_empty() || segment.as_ptr().is_some();
        if is_shared {
            let mut is_mapped = [u8::from(is_direct(&data[0]))];
            run(&group, Call::allreduce_in_place(unisono::group::Op::And, &mut is_mapped))?;
            ensure!(is_mapped == [1], ERR_RMA_SHARED, "the ranks do not all share memory");
        }
        let target = |(member, &[size, unit, context, _]): (usize, &[usize; 4])| Target {
            segment: if is_shared { 0 } else { member },
            start: if is_shared { starts[member] } else { 0 },
            size: if is_shared { size } else { data[member].len() },
            unit,
            context: context as u32,
            hold: Cell::new(Hold::None),
            tickets: Default::default(),
            kept: RefCell::default(),
        };
        let targets: Box<[_]> = cards.iter().enumerate().map(target).collect();
        if matches!(part, Part::New(_)) {
            let own = &targets[comm.rank];
            let start = data[own.segment].as_ptr().map(|start| start.wrapping_add(own.start));
            facts.base = Address(start.unwrap_or_default());
        }
        Ok(Self {
            handle: Cell::new(abi::WIN_NULL),
            facts,
            members: comm.local.clone(),
            rank: comm.rank,
            targets,
            is_all_direct: data.iter().chain(locks.iter()).all(is_direct),
            data,
            locks,
            group,
            is_fenced: Cell::new(false),
            is_all_locked: Cell::new(false),
            holds: Cell::new(0),
            started: Cell::new(None),
            exposure: Cell::new(None),
            name: RefCell::default(),
            hints: RefCell::new(hints),
            handler: RefCell::new(Handler::FATAL),
            attributes: Attributes::default(),
        })
    }

    #[inline(always)]
    pub fn segment(&self, target: &Target) -> &Segment<'static> {
        &self.data[target.segment]
    }

    /// A target's memory, if it is mapped into this process.
    pub fn address_of(&self, target: &Target) -> Option<Address> {
        self.segment(target).as_ptr().map(|start| Address(start.wrapping_add(target.start)))
    }

    /// The member `rank`, or `None` for `MPI_PROC_NULL`.
    pub fn member(&self, rank: c_int) -> Result<Option<usize>> {
        (rank != abi::PROC_NULL).then(|| self.members.check(rank)).transpose()
    }

    /// The target `rank`, if it can be accessed with nothing more to do.
    #[inline(always)]
    pub fn open_target(&self, rank: c_int) -> Option<&Target> {
        self.targets.get(rank as usize).filter(|target| match target.hold.get() {
            Hold::None => self.is_fenced.get(),
            hold => hold != Hold::Deferred,
        })
    }

    /// Makes ready to access `member`.
    pub fn enter(&self, member: usize) -> Result<&Target> {
        let target = &self.targets[member];
        if target.kept.borrow().len() >= MOST_KEPT {
            self.flush_locally(target)?;
        }
        if target.hold.get() == Hold::Deferred {
            // Another thread may come meanwhile, and take the lock a second time.
            self.take_lock(member, Want::Shared)?;
            if target.hold.replace(Hold::Passive(Some(Want::Shared))) != Hold::Deferred {
                self.give_lock(member, Want::Shared)?;
            }
        }
        let is_open = self.open_target(member as c_int).is_some();
        ensure!(
            is_open,
            ERR_RMA_SYNC,
            "no fence, lock or start has opened an epoch at rank {member}"
        );
        Ok(target)
    }

    pub fn has_direct_lock(&self, member: usize) -> bool {
        self.locks[member].as_ptr().is_some()
    }

    pub fn take_lock(&self, member: usize, want: Want) -> Result {
        if let Some(dead) = self.locks[member].take(0, want, Patience::Forever)? {
            self.give_lock(member, want)?;
            fail!(ERR_PROC_ABORTED, "world rank {dead} ended while it held the lock");
        }
        Ok(())
    }

    pub fn give_lock(&self, member: usize, want: Want) -> Result {
        Ok(self.locks[member].give(0, want, 1)?)
    }

    /// Completes the accesses to `target`.
    #[inline]
    pub fn flush(&self, target: &Target) -> Result {
        let _kept = target.kept.take();
        Ok(self.segment(target).flush()?)
    }

    /// The same if it needs no waiting. Returns whether it did not.
    #[inline(always)]
    pub fn try_flush(&self, target: &Target) -> bool {
        target.kept.borrow().is_empty() && self.segment(target).try_flush()
    }

    /// Completes the accesses to all, at once.
    pub fn flush_all(&self) -> Result {
        let _kept: Vec<_> = self.targets.iter().flat_map(|target| target.kept.take()).collect();
        Ok(self.data.flush()?)
    }

    /// Waits until the accesses to `target` are done with the program's memory.
    pub fn flush_locally(&self, target: &Target) -> Result {
        let _kept = target.kept.take();
        // Both are waited for, even if the first has failed.
        let [reads, writes] = target.tickets.each_ref().map(|ticket| {
            ticket.get().map_or(Ok(()), |ticket| self.segment(target).finish(ticket))
        });
        Ok(reads.and(writes)?)
    }

    /// Completes all members' accesses. It meets the others even after a failure.
    pub fn fence(&self) -> Result {
        self.flush_all().and(run(&self.group, Call::barrier()))
    }

    pub fn call_handler(&self, code: c_int, report: &str) {
        let handler = self.handler.borrow().clone();
        handler.invoke(self.handle.get().0, code, report);
    }
}

impl Target {
    /// The offset in its segment of the displacement, if the `span` around that lies in its memory.
    #[inline(always)]
    pub fn locate(&self, displacement: i64, span: std::ops::Range<isize>) -> Option<usize> {
        let at = usize::try_from(displacement).ok()?.checked_mul(self.unit)?;
        at.checked_add_signed(span.start)?;
        (at.checked_add_signed(span.end)? <= self.size).then(|| self.start + at)
    }

    /// Takes note of an access that is under way.
    #[inline]
    pub fn note(&self, ticket: Ticket, writes_program_memory: bool) {
        self.tickets[usize::from(writes_program_memory)].set(Some(ticket));
    }

    /// Whether every access so far has been done with the program's memory at once.
    #[inline(always)]
    pub fn has_had_no_ticket(&self) -> bool {
        self.tickets.iter().all(|ticket| ticket.get().is_none())
    }

    /// Keeps a datatype until the next flush.
    pub fn keep(&self, datatype: &Rc<Type>) {
        let mut kept = self.kept.borrow_mut();
        if !kept.iter().rev().take(2).any(|known| Rc::ptr_eq(known, datatype)) {
            kept.push(datatype.clone());
        }
    }
}
