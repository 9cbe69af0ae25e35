//! The messages that reach a shared segment on another host.
