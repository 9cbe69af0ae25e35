//! Failures, and the words for their classes.

use crate::abi;
use crate::communicator::Communicator;
use crate::window::Window;
use std::ffi::c_int;
use std::fmt;
use std::rc::Rc;

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// Returns a failure of the class `abi::$class`.
macro_rules! fail {
    ($class:ident, $($cause:tt)*) => {
        return Err($crate::error::Failure::new($crate::abi::$class, format_args!($($cause)*)))
    };
}

/// Fails unless `$condition` holds.
macro_rules! ensure {
    ($condition:expr, $class:ident, $($cause:tt)*) => {
        if !$condition {
            fail!($class, $($cause)*);
        }
    };
}

/// A failed call. It is boxed so that success fits a register.
#[derive(Clone)]
pub struct Failure(pub Box<Details>);

#[derive(Clone)]
pub struct Details {
    /// A class, or whatever a callback returned.
    pub code: c_int,
    pub cause: String,
    /// Whose handler hears of it, if the call names no communicator.
    pub comm: Option<Rc<Communicator>>,
    /// Likewise, and before that one's.
    pub window: Option<Rc<Window>>,
}

impl Failure {
    #[cold]
    #[inline(never)]
    pub fn new(code: c_int, cause: fmt::Arguments<'_>) -> Self {
        Self(Box::new(Details { code, cause: cause.to_string(), comm: None, window: None }))
    }

    #[cold]
    pub fn on(mut self, comm: Option<&Rc<Communicator>>) -> Self {
        self.0.comm = comm.cloned();
        self
    }

    #[cold]
    pub fn on_window(mut self, window: &Rc<Window>) -> Self {
        self.0.window = Some(window.clone());
        self
    }

    #[cold]
    pub fn in_class(mut self, class: c_int) -> Self {
        self.0.code = class;
        self
    }
}

/// The result of a callback that returned `code`.
pub fn from_callback(code: c_int, callback: &str) -> Result {
    match code {
        abi::SUCCESS => Ok(()),
        _ => Err(Failure::new(code, format_args!("the program's {callback} returned {code}"))),
    }
}

impl From<unisono::Error> for Failure {
    #[cold]
    fn from(error: unisono::Error) -> Self {
        use unisono::Error;
        use unisono::segment::Fault;
        let class = match &error {
            Error::TooLong { message, capacity } => {
                let (source, bytes) = (message.source, message.bytes);
                let cause = format_args!(
                    "the message from world rank {source} holds {bytes} bytes, and the buffer only {capacity}"
                );
                return Self::new(abi::ERR_TRUNCATE, cause);
            }
            Error::PeerGone { .. }
            | Error::MemberLeft(_)
            | Error::Incomplete(_)
            | Error::NoMajority { .. } => abi::ERR_PROC_ABORTED,
            Error::Disagreement(_) => abi::ERR_NOT_SAME,
            Error::Segment(fault) => match **fault {
                Fault::OutOfRange { .. } => abi::ERR_RMA_RANGE,
                Fault::Attachment(_) => abi::ERR_RMA_ATTACH,
                Fault::NotMade(_) => abi::ERR_NO_MEM,
                Fault::BadUpdate => abi::ERR_OP,
                _ => abi::ERR_OTHER,
            },
            Error::BadCall(_) => abi::ERR_ARG,
            Error::Io(error) if error.kind() == std::io::ErrorKind::OutOfMemory => abi::ERR_NO_MEM,
            _ => abi::ERR_OTHER,
        };
        Self::new(class, format_args!("{error}"))
    }
}

macro_rules! classes {
    ($($class:ident $words:literal)*) => {
        /// A predefined class's name and meaning.
        pub fn describe(class: c_int) -> Option<&'static str> {
            match class {
                $(abi::$class => Some(concat!("MPI_", stringify!($class), ": ", $words)),)*
                abi::T_ERR_CANNOT_INIT..=abi::T_ERR_PVAR_NO_ATOMIC => Some("an error of the tool interface"),
                _ => None,
            }
        }
    };
}

classes! {
    SUCCESS "no error"
    ERR_BUFFER "bad buffer"
    ERR_COUNT "bad count"
    ERR_TYPE "bad datatype"
    ERR_TAG "bad tag"
    ERR_COMM "bad communicator"
    ERR_RANK "bad rank"
    ERR_REQUEST "bad request"
    ERR_ROOT "bad root"
    ERR_GROUP "bad group"
    ERR_OP "bad operator"
    ERR_TOPOLOGY "bad topology"
    ERR_DIMS "bad dimensions"
    ERR_ARG "bad argument"
    ERR_UNKNOWN "unknown error"
    ERR_TRUNCATE "the data was cut short"
    ERR_OTHER "the call failed"
    ERR_INTERN "a fault in the library"
    ERR_PENDING "the request is still pending"
    ERR_IN_STATUS "see the error field of each status"
    ERR_ACCESS "access denied"
    ERR_AMODE "bad access mode"
    ERR_ASSERT "bad assertion"
    ERR_BAD_FILE "bad file name"
    ERR_BASE "bad base address"
    ERR_CONVERSION "a conversion failed"
    ERR_DISP "bad displacement"
    ERR_DUP_DATAREP "the data representation exists"
    ERR_FILE_EXISTS "the file exists"
    ERR_FILE_IN_USE "the file is in use"
    ERR_FILE "bad file"
    ERR_INFO_KEY "bad info key"
    ERR_INFO_NOKEY "no such info key"
    ERR_INFO_VALUE "bad info value"
    ERR_INFO "bad info object"
    ERR_IO "input or output failed"
    ERR_KEYVAL "bad attribute key"
    ERR_LOCKTYPE "bad lock type"
    ERR_NAME "no such service name"
    ERR_NO_MEM "out of memory"
    ERR_NOT_SAME "the ranks' collective calls differ"
    ERR_NO_SPACE "out of space"
    ERR_NO_SUCH_FILE "no such file"
    ERR_PORT "bad port name"
    ERR_QUOTA "over quota"
    ERR_READ_ONLY "the file is read-only"
    ERR_RMA_ATTACH "the memory cannot be attached"
    ERR_RMA_CONFLICT "accesses to a window conflict"
    ERR_RMA_RANGE "outside the window"
    ERR_RMA_SHARED "the memory cannot be shared"
    ERR_RMA_SYNC "bad synchronisation of a window"
    ERR_SERVICE "bad service name"
    ERR_SIZE "bad size"
    ERR_SPAWN "processes could not be spawned"
    ERR_UNSUPPORTED_DATAREP "unsupported data representation"
    ERR_UNSUPPORTED_OPERATION "unsupported operation"
    ERR_WIN "bad window"
    ERR_RMA_FLAVOR "the window is of another flavour"
    ERR_PROC_ABORTED "a peer is gone"
    ERR_VALUE_TOO_LARGE "the value is too large for its type"
    ERR_SESSION "bad session"
    ERR_ERRHANDLER "bad error handler"
    ERR_ABI "the ABI's properties are set already"
    ERR_LASTCODE "the last predefined error code"
}
