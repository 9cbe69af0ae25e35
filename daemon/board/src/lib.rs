//! The task board.
