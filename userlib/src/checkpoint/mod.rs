//! Coordinated checkpoints.

/// What can go wrong with a checkpoint alone.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {}
