//! The topology planner.
