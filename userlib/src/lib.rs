//! Tagged messaging between the ranks of a job, over shared memory and AF_XDP.
//!
//! ```
//! # unisono::testing::run(2, |endpoint| {
//! use unisono::{Any, Rank, Tag};
//!
//! if endpoint.rank() == Rank(0) {
//!     endpoint.send(Rank(1), Tag(7), &[1.5, 2.5])?;
//! } else {
//!     let mut numbers = [0.0; 8];
//!     let status = endpoint.recv(Any, Tag(7), &mut numbers)?;
//!     assert_eq!(numbers[..status.count::<f64>()], [1.5, 2.5]);
//! }
//! # Ok(()) });
//! ```
//!
//! A program calls [`init`] for its [`Endpoint`], and is started by `unisono run`. A service
//! joins a [`NamedJob`]. Tests start their ranks with [`testing::run`].

mod address;
pub mod checkpoint;
#[doc(hidden)]
pub mod collective;
mod endpoint;
mod error;
pub mod future;
pub mod group;
mod job;
#[doc(hidden)]
pub mod line;
pub mod mailbox;
#[doc(hidden)]
pub mod matching;
#[doc(hidden)]
pub mod names;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod rounds;
pub mod segment;
pub mod settings;
mod station;
pub mod testing;

pub use address::{Any, Filter, Label, Source, Status};
pub use endpoint::raw;
pub use endpoint::{
    Buffer, Completion, Endpoint, Matched, NetCounters, Plain, RecvStorage, Request, Scope,
    SendStorage, Storage,
};
pub use error::{Disagreement, Error, Failed, Gone, Result};
pub use future::{Handle, SharedEndpoint};
pub use group::Group;
#[doc(hidden)]
pub use job::module;
pub use job::{Location, NamedJob, Node, Spawn};
pub use settings::{Driver, Settings};
pub use unisono_uapi::net::LaneReport;
pub use unisono_uapi::status::Presence;
pub use unisono_uapi::{Context, Rank, Tag};

/// Joins the job that `unisono run` started, and returns once every rank has. A program started
/// by itself joins the [`NamedJob`] that `UNISONO_JOB`, `UNISONO_SIZE` and perhaps `UNISONO_RANK`
/// describe, or else is the only rank of its own job.
pub fn init() -> Result<Endpoint> {
    init_with(&Settings::from_environment()?)
}

/// Like [`init`], with settings that the program chose.
pub fn init_with(settings: &Settings) -> Result<Endpoint> {
    job::join_from_environment(settings)
}

/// The manual's examples, as tests.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../../README.md"),
    include_str!("../../docs/library.md"),
    include_str!("../../docs/groups.md"),
    include_str!("../../docs/mailboxes.md"),
    include_str!("../../docs/async.md"),
    include_str!("../../docs/segments.md"),
    include_str!("../../docs/checkpoints.md"),
    include_str!("../../docs/clusters.md"),
)]
mod manual {}
