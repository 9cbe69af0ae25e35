//! Named mailboxes.

/// What can go wrong with a mailbox alone.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {}
