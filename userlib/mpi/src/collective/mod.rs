//! What all collectives share: their three forms, and the two ways that their data travels.
//!
//! Those of an intra-communicator are calls of its [`Group`]. Those between two groups, or between
//! neighbours, send each block straight to its receiver.

pub mod blocks;
pub mod operator;

use crate::args::Out;
use crate::buffer::Buffer;
use crate::calls::{start_receive, start_send};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::info::Info;
use crate::state::mpi;
use crate::work::Work;
use crate::{abi, request, threads};
use blocks::Flat;
use std::ffi::c_int;
use std::rc::Rc;
use unisono::Label;
use unisono::group::{Call, Group, Pending};
use unisono::raw::Mode;

pub enum Form<'a> {
    Blocking,
    Immediate(Out<'a, abi::Request>),
    Persistent(Out<'a, abi::Request>),
}

impl<'a> Form<'a> {
    pub fn persistent(_hints: Info, out: Out<'a, abi::Request>) -> Self {
        Self::Persistent(out)
    }

    /// Carries out `plan`, now or at each start.
    #[inline(always)]
    pub fn launch(
        self,
        comm: Rc<Communicator>,
        plan: impl Fn(Channel<'_>) -> Result<Work> + 'static,
    ) -> Result {
        let (group, tag) = (&comm.group, comm.next_tag());
        match self {
            Self::Blocking => match plan(Channel { comm: &comm, group, tag, may_block: true })? {
                Work::Done => Ok(()),
                work => work.complete(),
            },
            Self::Immediate(out) => request::issue(out, Some(&comm), || {
                plan(Channel { comm: &comm, group, tag, may_block: false })
            }),
            Self::Persistent(out) => {
                // Ranks may start persistent collectives in different orders, so each is kept apart.
                let group = group.duplicate();
                request::prepare(out, comm.clone(), move || {
                    plan(Channel { comm: &comm, group: &group, tag, may_block: false })
                })
            }
        }
    }
}

/// Where one collective's data goes.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    pub comm: &'a Communicator,
    group: &'a Group<'static>,
    tag: u64,
    may_block: bool,
}

/// A block, and the peer that it goes to or comes from.
pub type Leg = (c_int, Buffer);

/// Starts `call`.
///
/// # Safety
/// Its buffers must last until the work is done.
#[inline(always)]
pub unsafe fn start(group: &Group<'static>, call: Call<'_>) -> Work {
    // SAFETY: the caller's promise.
    Work::Group(Box::new(unsafe {
        std::mem::transmute::<Pending<'_>, Pending<'static>>(group.start_unstaged(call))
    }))
}

/// Runs this rank's part of `call`, letting other threads in if that takes more than a moment.
#[inline(always)]
pub fn run(group: &Group<'static>, call: Call<'_>) -> Result {
    // SAFETY: it is done before this returns.
    unsafe { group.begin_ahead(call) }?.map_or(Ok(()), finish)
}

#[inline(never)]
fn finish(pending: Pending<'_>) -> Result {
    if !threads::patience().is_some_and(|it| mpi().raw().wait_for_group(&pending, it)) {
        threads::wait(&|watch| watch.has_ended(&pending));
    }
    Ok(pending.wait()?)
}

impl Channel<'_> {
    /// Makes a call of the group on `input` and `output`, and unpacks the latter afterwards.
    #[inline(always)]
    pub fn call(
        self,
        mut input: Flat,
        mut output: Flat,
        make: impl for<'a> FnOnce(&'a mut Flat, &'a mut Flat) -> Call<'a>,
    ) -> Result<Work> {
        let call = make(&mut input, &mut output);
        if self.may_block {
            run(self.group, call)?;
            output.unload();
            return Ok(Work::Done);
        }
        // SAFETY: the bytes are the program's, or copies that the work keeps.
        let work = unsafe { start(self.group, call) };
        if !input.is_copy() && !output.is_copy() {
            return Ok(work);
        }
        Ok(Work::all([Ok(work)], move || {
            drop(input);
            output.unload();
            Ok(())
        }))
    }

    /// Sends and receives blocks. Those between one pair of ranks match in order.
    pub fn exchange(
        self,
        sends: &[Leg],
        receives: &[Leg],
        then: impl FnOnce() -> Result + 'static,
    ) -> Work {
        let Self { comm, tag, .. } = self;
        let receive = |(peer, buffer): &Leg| {
            let filter = Label::new(comm.context + 1, tag).into();
            start_receive(buffer, comm.route(*peer)?.map(|route| (route.rank.into(), filter)))
        };
        let send = |(peer, buffer): &Leg| {
            let to = comm.route(*peer)?.map(|it| (it.rank, Label::new(it.context + 1, tag)));
            start_send(buffer, to, Mode::Standard)
        };
        Work::all(receives.iter().map(receive).chain(sends.iter().map(send)), then)
    }
}

/// Carries out a collective that is nothing but these messages.
pub fn launch_exchange(
    form: Form<'_>,
    comm: Rc<Communicator>,
    sends: Vec<Leg>,
    receives: Vec<Leg>,
) -> Result {
    form.launch(comm, move |channel| Ok(channel.exchange(&sends, &receives, || Ok(()))))
}

/// What a rank is to a collective with a root.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The root, of its own group or for the remote one.
    Root,
    /// One of those that the root serves.
    Served,
    /// In the root's group of an inter-communicator.
    Idle,
}

impl Role {
    #[inline]
    pub fn of(comm: &Communicator, root: c_int) -> Result<Self> {
        let (is_inter, size) = (comm.remote.is_some(), comm.peers().len());
        Ok(match root {
            abi::ROOT if is_inter => Self::Root,
            abi::PROC_NULL if is_inter => Self::Idle,
            _ if root as usize >= size => fail!(ERR_ROOT, "there is no rank {root} among {size}"),
            _ if !is_inter && root as usize == comm.rank => Self::Root,
            _ => Self::Served,
        })
    }
}

/// The same buffer for each of `comm`'s peers.
pub fn for_all(comm: &Communicator, buffer: &Buffer) -> Vec<Leg> {
    (0..comm.peers().len() as c_int).map(|peer| (peer, buffer.clone())).collect()
}
