//! The engine without a process around it: in the simulator, and against a scripted peer.

mod departure;
mod scripted;
mod segments;
mod simulated;
