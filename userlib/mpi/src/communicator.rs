//! Communicators: who is in them, and how each member is addressed.
//!
//! Every member picks the context that it receives in, and tells the others. So making a
//! communicator takes one allgather and no negotiation, however many threads make others meanwhile.

use crate::abi;
use crate::attributes::Attributes;
use crate::buffered::SendBuffer;
use crate::error::Result;
use crate::handler::Handler;
use crate::info::Info;
use crate::members::Members;
use crate::state::mpi;
use crate::topology::Topology;
use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;
use unisono::group::{Group, Metronome};
use unisono::{Context, Filter, Label, Rank, Source, Tag};

/// A member, and the context in which it receives the program's messages. The library's own
/// messages go to the next context.
#[derive(Clone, Copy)]
pub struct Route {
    pub rank: Rank,
    pub context: u32,
}

pub struct Communicator {
    pub handle: Cell<abi::Comm>,
    /// This process's place in `local`.
    pub rank: usize,
    pub local: Rc<Members>,
    /// The other group of an inter-communicator.
    pub remote: Option<Rc<Members>>,
    /// The context in which this process receives.
    pub context: u32,
    /// The way to each of [`peers`](Self::peers).
    routes: Box<[Cell<Route>]>,
    /// The tags that the library's own messages have used.
    tags_used: Cell<u64>,
    pub metronome: Cell<Option<Box<Metronome<'static, 'static>>>>,
    /// Of both groups, if there are two: first the one whose first member has the lower world rank.
    pub group: Group<'static>,
    pub topology: RefCell<Option<Rc<Topology>>>,
    pub name: RefCell<Vec<u8>>,
    pub hints: RefCell<Info>,
    /// `None` until the program sets one.
    pub handler: RefCell<Option<Handler>>,
    pub attributes: Attributes,
    pub send_buffer: Rc<SendBuffer>,
}

/// A context that this process has never received in, with the next one free too.
pub fn new_context() -> Result<u32> {
    let context = mpi().contexts_used.get();
    ensure!(
        context < Context::FIRST_RESERVED.0,
        ERR_OTHER,
        "this process has made 2^31 communicators and windows"
    );
    mpi().contexts_used.set(context + 2);
    Ok(context)
}

#[cold]
fn bad_tag<T>(tag: c_int) -> Result<T> {
    fail!(ERR_TAG, "the tag {tag} is negative")
}

#[inline(always)]
pub fn check_tag(tag: c_int) -> Result<Tag> {
    u64::try_from(tag).map(Tag).or_else(|_| bad_tag(tag))
}

impl Communicator {
    /// One whose peers all receive in `context` too, until it hears otherwise.
    pub fn new(
        group: Group<'static>,
        local: Rc<Members>,
        remote: Option<Rc<Members>>,
        context: u32,
    ) -> Self {
        let peers = &remote.as_ref().unwrap_or(&local).ranks;
        Self {
            handle: Cell::new(abi::COMM_NULL),
            rank: local.own_place().expect("only members make a communicator"),
            routes: peers.iter().map(|&rank| Cell::new(Route { rank, context })).collect(),
            local,
            remote,
            context,
            tags_used: Cell::new(0),
            metronome: Cell::new(None),
            group,
            topology: RefCell::default(),
            name: RefCell::default(),
            hints: RefCell::default(),
            handler: RefCell::default(),
            attributes: Attributes::default(),
            send_buffer: Rc::default(),
        }
    }

    pub fn predefine() -> Result {
        let endpoint = mpi().endpoint();
        for (handle, name, group) in [
            (abi::COMM_WORLD, "MPI_COMM_WORLD", endpoint.world()),
            (abi::COMM_SELF, "MPI_COMM_SELF", endpoint.world().subset(0, &[endpoint.rank()])?),
        ] {
            let members = Members::new(group.members().into());
            let comm = Self::new(group, members, None, new_context()?);
            comm.handle.set(handle);
            comm.name.replace(name.into());
            mpi().comms.borrow_mut().predefine(handle, Rc::new(comm));
        }
        Ok(())
    }

    /// Those that the program's ranks refer to.
    #[inline]
    pub fn peers(&self) -> &Rc<Members> {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    /// Where the job's `rank` is in [`group`](Self::group).
    pub fn place_in_group(&self, rank: Rank) -> Option<usize> {
        let mut sides = [&self.local, self.peers()];
        sides.sort_by_key(|side| side.ranks[0]);
        sides[0].place_of(rank).or_else(|| Some(sides[0].len() + sides[1].place_of(rank)?))
    }

    /// Takes note of the context of each member of the group.
    pub fn learn_contexts(&self, contexts: &[u32]) {
        for route in &self.routes {
            let rank = route.get().rank;
            let place = self.place_in_group(rank).expect("peers are members");
            route.set(Route { rank, context: contexts[place] });
        }
    }

    /// A tag for the messages of the next collective.
    #[inline]
    pub fn next_tag(&self) -> u64 {
        self.tags_used.replace(self.tags_used.get() + 1)
    }

    #[inline(always)]
    pub fn find_route(&self, rank: c_int) -> Option<Route> {
        self.routes.get(rank as usize).map(Cell::get)
    }

    /// The way to the peer `rank`, or `None` for `MPI_PROC_NULL`.
    #[inline(always)]
    pub fn route(&self, rank: c_int) -> Result<Option<Route>> {
        match self.find_route(rank) {
            Some(route) => Ok(Some(route)),
            None if rank == abi::PROC_NULL => Ok(None),
            None => self.peers().check(rank).map(|_| None),
        }
    }

    /// Where a send goes, unless nowhere.
    #[inline(always)]
    pub fn destination(&self, rank: c_int, tag: c_int) -> Result<Option<(Rank, Label)>> {
        let tag = check_tag(tag)?;
        Ok(self.route(rank)?.map(|route| (route.rank, Label::new(route.context, tag))))
    }

    /// What a receive accepts, unless nothing.
    #[inline(always)]
    pub fn selection(&self, rank: c_int, tag: c_int) -> Result<Option<(Source, Filter)>> {
        let tag = if tag == abi::ANY_TAG { None } else { Some(check_tag(tag)?) };
        let filter = Filter { context: Context(self.context), tag };
        if rank == abi::ANY_SOURCE {
            return Ok(Some((Source(None), filter)));
        }
        Ok(self.route(rank)?.map(|route| (route.rank.into(), filter)))
    }

    #[inline]
    pub fn status(&self, message: unisono::Status) -> abi::Status {
        let source = self.peers().place_of(message.source).map_or(abi::UNDEFINED, |it| it as c_int);
        abi::Status::new(source, message.tag.0 as c_int, message.bytes)
    }

    pub fn handler(&self) -> Handler {
        self.handler.borrow().clone().unwrap_or(Handler::FATAL)
    }

    pub fn call_handler(&self, code: c_int, report: &str) {
        self.handler().invoke(self.handle.get().0, code, report);
    }
}
