//! The messages that a checkpoint finds in flight.
