//! Why there is no plan.

/// Why a file could not be read, or a plan or a placement not be made.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A mistake in one row of a file. Rows are counted from 1, as an editor counts lines.
    #[error("row {row}: {what}")]
    Row {
        /// The row's number.
        row: u64,
        /// What is wrong with it.
        what: String,
    },
    /// A mistake in the input as a whole.
    #[error("{0}")]
    Input(String),
    /// There is nothing to plan for.
    #[error("there is no flow with a rate above zero between two different nodes")]
    NoFlows,
    /// The input is past a limit of size.
    #[error("there are more than {limit} {what}, which is the planner's limit")]
    TooMany {
        /// What there is too much of.
        what: &'static str,
        /// How much is allowed.
        limit: usize,
    },
    /// No topology can meet the demand.
    #[error("{flow} is impossible: {why}")]
    Impossible {
        /// A flow that cannot be carried.
        flow: String,
        /// The limit in its way.
        why: String,
    },
    /// The search found nothing that fits, though something may exist.
    #[error(
        "found no topology that fits: in the last one tried, {0}. Ease a limit, or raise --effort"
    )]
    NotFound(String),
}

impl Error {
    pub(crate) fn check_count(what: &'static str, count: usize, limit: usize) -> Result<(), Self> {
        if count > limit { Err(Self::TooMany { what, limit }) } else { Ok(()) }
    }
}
