//! `libmpi_abi`: the MPI 5.0 standard ABI, as a translation onto [`unisono`].
//!
//! The exported functions are generated from `table/`. Each goes through `entry`, which admits the
//! thread and reports errors, converts its arguments by `args`, and calls its namesake in `calls`.

#[macro_use]
mod error;

mod abi;
mod args;
mod attributes;
mod buffer;
mod buffered;
mod calls;
mod collective;
mod communicator;
mod datatype;
mod dialect;
mod entry;
mod handler;
mod handles;
mod info;
mod members;
mod request;
mod state;
mod threads;
mod topology;
mod window;
mod work;

#[allow(non_snake_case, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
mod exports {
    use crate::args::arg;
    use crate::collective::Form;
    use crate::entry::{self, Access};
    use crate::handler::Scope;
    use crate::{abi, calls, dialect};
    use std::ffi::{c_char, c_int, c_void};

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
