//! Starting a process that joins a running job.

use crate::Rank;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

/// The variable that holds the rank that has spawned a process.
pub const PARENT_VARIABLE: &str = "UNISONO_PARENT";

/// What to start, and where.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// The name of a logical node, or of a machine.
    pub node: String,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Variables to set, beyond the job's.
    pub environment: Vec<(OsString, OsString)>,
}

/// The new process's rank, or why there is none.
pub type Outcome = Result<Rank, String>;
