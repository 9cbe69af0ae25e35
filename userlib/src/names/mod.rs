//! A rank's questions to the name service, and their answers.

#[derive(Debug, Default)]
pub struct Desk;
