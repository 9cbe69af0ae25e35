//! Segments under a name, which any rank of the job can open.

use super::raw::Part;
use super::{Fault, Segment};
use crate::names::{Answer, Name, Request, Space};
use crate::station::Patience;
use crate::{Endpoint, Error, Result};
use std::time::Instant;

impl Endpoint {
    /// Makes a segment of `len` zero bytes, which takes memory only as it is touched. The segment
    /// and its name last until the result is dropped, or this rank ends.
    pub fn create_segment(&self, name: &str, len: usize) -> Result<Segment<'_>> {
        // SAFETY: the memory is the library's.
        let mut segment = unsafe { Segment::make(self, Part::New(len)) }?;
        let name = Name::new(Space::Segment, name);
        match self.ask_names(Request::Claim(name.clone(), segment.id), Patience::Forever)? {
            Answer::Done => segment.name = Some(name),
            other => return Err(fault_of(other, name)),
        }
        Ok(segment)
    }

    /// Opens the segment called `name`, and fails with [`Fault::Missing`] if there is none.
    pub fn open_segment(&self, name: &str) -> Result<Segment<'_>> {
        self.find_segment(Request::Lookup(Name::new(Space::Segment, name)), Patience::Forever)
    }

    /// Opens the segment called `name` once there is one, and fails with [`Error::TimedOut`] if
    /// there is none by `deadline`.
    pub fn await_segment(&self, name: &str, deadline: Instant) -> Result<Segment<'_>> {
        self.find_segment(
            Request::Await(Name::new(Space::Segment, name)),
            Patience::Until(deadline),
        )
    }

    fn find_segment(&self, request: Request, patience: Patience) -> Result<Segment<'_>> {
        let name = request.name().clone();
        match self.ask_names(request, patience)? {
            Answer::Found(holder) => Segment::open(self, holder.rank, holder.id),
            other => Err(fault_of(other, name)),
        }
    }
}

fn fault_of(answer: Answer, Name { text: name, .. }: Name) -> Error {
    match answer {
        Answer::Taken(holder) => Fault::Taken { name, owner: holder.rank },
        Answer::Refused(refusal) => Fault::Name(refusal),
        _ => Fault::Missing(name),
    }
    .into()
}
