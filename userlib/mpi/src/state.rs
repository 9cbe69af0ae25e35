//! All that exists between `MPI_Init` and `MPI_Finalize`.

use crate::abi;
use crate::args::{Arg, conversions};
use crate::attributes::Key;
use crate::buffered::SendBuffer;
use crate::collective::operator::Custom;
use crate::communicator::Communicator;
use crate::datatype::{self, Type};
use crate::entry::{self, ENDED, IN_OPERATOR, STARTED, THREADED};
use crate::error::Result;
use crate::handles::Table;
use crate::members::Members;
use crate::request::Request;
use crate::threads::{self, Followers};
use crate::window::{self, Window};
use foldhash::HashMap;
use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem::MaybeUninit;
use std::rc::Rc;
use unisono::raw::Raw;
use unisono::{Endpoint, Matched};

type Objects<H, T> = RefCell<Table<H, T>>;

#[derive(Default)]
pub struct Mpi {
    pub comms: Objects<abi::Comm, Rc<Communicator>>,
    pub types: Objects<abi::Datatype, Rc<Type>>,
    pub groups: Objects<abi::Group, Rc<Members>>,
    pub operators: Objects<abi::Op, Custom>,
    pub windows: Objects<abi::Win, Rc<Window>>,
    pub requests: Objects<abi::Request, Request>,
    pub messages: Objects<abi::Message, (Matched, Rc<Communicator>)>,
    pub keys: Objects<abi::Keyval, Rc<Key>>,
    /// Requests that the program freed before they ended.
    pub detached: RefCell<Vec<Request>>,
    /// What `MPI_Alloc_mem` has lent, by address.
    pub allocations: RefCell<HashMap<usize, unisono::Buffer>>,
    /// The types that `MPI_Type_create_f90_*` have made, by combiner, precision and range.
    pub fortran_types: RefCell<HashMap<[i32; 3], abi::Datatype>>,
    pub send_buffer: Rc<SendBuffer>,
    pub contexts_used: Cell<u32>,
    pub followers: RefCell<Followers>,
    pub vain_polls: Cell<u32>,
    /// Room for a blocking collective's spans of input and output.
    pub spans: [Cell<Vec<std::ops::Range<usize>>>; 2],
}

struct Global<T>(UnsafeCell<MaybeUninit<T>>);

// SAFETY: `entry` lets one thread at a time reach them: by the lock, or by the thread level.
unsafe impl<T> Sync for Global<T> {}

/// It is never dropped: transfers that the program left open point into it while they are closed.
static MPI: Global<Mpi> = Global(UnsafeCell::new(MaybeUninit::uninit()));
static ENDPOINT: Global<Endpoint> = Global(UnsafeCell::new(MaybeUninit::uninit()));

/// Only for calls that `entry` has admitted as `Running` or `Local`.
#[inline(always)]
pub fn mpi() -> &'static Mpi {
    // SAFETY: `start` has written it before any such call is admitted.
    unsafe { (*MPI.0.get()).assume_init_ref() }
}

impl Mpi {
    /// Only for calls that `entry` has admitted as `Running`, but for its rank and size.
    #[inline(always)]
    pub fn endpoint(&self) -> &'static Endpoint {
        // SAFETY: it is there from `start` to `take_endpoint`, after which no call is admitted.
        unsafe { (*ENDPOINT.0.get()).assume_init_ref() }
    }

    #[inline(always)]
    pub fn raw(&self) -> Raw<'static> {
        self.endpoint().raw()
    }
}

/// Joins the job. One thread calls it, once.
pub fn start(is_threaded: bool) -> Result {
    crate::dialect::read_environment()?;
    let endpoint = unisono::init()?;
    if is_threaded {
        threads::allow(endpoint.raw().knocker()?);
    }
    // SAFETY: the wait ends only when its condition holds, and the kernels keep to their bytes.
    unsafe {
        endpoint.adapt_segments(window::update::kernel_of, is_threaded.then_some(threads::wait))
    };
    // SAFETY: no other call is admitted yet.
    unsafe {
        (*ENDPOINT.0.get()).write(endpoint);
        (*MPI.0.get()).write(Mpi::default());
    }
    datatype::predefine(&mut mpi().types.borrow_mut());
    mpi().groups.borrow_mut().predefine(abi::GROUP_EMPTY, Members::new(Vec::new()));
    Communicator::predefine()?;
    entry::set(if is_threaded { STARTED | THREADED } else { STARTED }, true);
    Ok(())
}

/// Ends the time in which calls are admitted, unless the endpoint is busy or gone. The caller has
/// the lock, if there is one.
pub fn take_endpoint() -> Option<Endpoint> {
    (entry::is_running() && !entry::is(IN_OPERATOR)).then(|| {
        entry::set(ENDED, true);
        // SAFETY: it is there, and nothing uses it from now on.
        unsafe { (*ENDPOINT.0.get()).assume_init_read() }
    })
}

conversions! {
    [abi::Comm => Rc<Communicator>] |raw| mpi().comms.borrow().get(raw).cloned();
    [abi::Datatype => Rc<Type>] |raw| mpi().types.borrow().get(raw).cloned();
    [abi::Win => Rc<Window>] |raw| mpi().windows.borrow().get(raw).cloned();
    [abi::Group => Rc<Members>] |raw| mpi().groups.borrow().get(raw).cloned();
}

/// The object behind a handle.
#[inline(always)]
pub fn lookup<H: abi::Handle, T>(handle: H) -> Result<Rc<T>>
where
    Rc<T>: Arg<H>,
{
    // SAFETY: a handle is no pointer.
    unsafe { Arg::from_c(handle) }
}
