//! Named shared segments.

/// What can go wrong with a segment alone.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {}
