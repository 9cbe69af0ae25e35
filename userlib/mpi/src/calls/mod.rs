//! The functions of `table/supported.txt`, in lower case.

mod accesses;
mod arrays;
mod attributes;
mod collectives;
mod communicators;
mod completion;
mod constructors;
mod environment;
mod epochs;
mod errors;
mod extensions;
mod groups;
mod info;
mod pack;
mod quick;
mod quick_collectives;
mod receive;
mod reductions;
mod send;
mod status;
mod topology;
mod type_constructors;
mod types;
mod windows;

pub use self::{
    accesses::*, arrays::*, attributes::*, collectives::*, communicators::*, completion::*,
    constructors::*, environment::*, epochs::*, errors::*, extensions::*, groups::*, info::*,
    pack::*, quick::*, quick_collectives::*, receive::*, reductions::*, send::*, status::*,
    topology::*, type_constructors::*, types::*, windows::*,
};

/// What nearly every function here needs.
mod prelude {
    pub(crate) use crate::abi::{self, Handle};
    pub use crate::args::{Address, Array, Count, Number, Numbers, Out, StatusOut};
    pub use crate::buffer::Buffer;
    pub use crate::communicator::Communicator;
    pub use crate::datatype::Type;
    pub use crate::error::Result;
    pub use crate::info::Info;
    pub use crate::members::Members;
    pub use crate::state::{lookup, mpi};
    pub use crate::work::Work;
    pub use std::ffi::{CStr, c_char, c_int};
    pub use std::rc::Rc;

    pub type Comm = Rc<Communicator>;
    pub type Win = Rc<crate::window::Window>;
    pub type Flag<'a> = Out<'a, c_int>;

    /// Stores a call's one result.
    #[inline]
    pub fn give<T>(out: Out<'_, T>, value: impl Into<T>) -> Result {
        out.set(value.into());
        Ok(())
    }
}
