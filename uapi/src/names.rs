//! Questions to the name service, and its answers.
