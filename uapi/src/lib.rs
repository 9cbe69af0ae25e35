//! Every byte layout that crosses a process or a host. Little-endian, versioned, without I/O.
#![forbid(unsafe_code)]

pub mod atlas;
pub mod checkpoint;
pub mod cluster;
pub mod control;
pub mod frame;
pub mod group;
mod ids;
pub mod launch;
pub mod mailbox;
pub mod named;
pub mod names;
pub mod net;
pub mod packet;
pub mod pmi;
pub mod segment;
pub mod shm;
pub mod spawn;
pub mod status;
pub mod stream;
pub mod verbs;

pub use ids::{Context, Rank, Tag};

/// The version of all layouts in this crate. Processes that differ in it refuse each other.
pub const WIRE_VERSION: u8 = 3;

/// The most ranks in one job.
pub const MAX_RANKS: u32 = 1 << 16;

/// The numbers after a job's first ranks that stand for modules in daemons. Spawned ranks follow.
pub const MOST_MODULES: u32 = 2;
