//! An operation's own copies of its buffers, so that it can outlive the caller's.

use super::Call;
use crate::collective::{Pile, TaskId, Work};
use crate::protocol::Region;
use crate::station::Visit;
use crate::{Endpoint, Result};
use std::ops::Range;
use unisono_uapi::group::Verb;

#[derive(Debug, Default)]
pub struct Stage {
    input: Pile,
    output: Pile,
    concatenation: Pile,
}

/// Where a staged operation's result belongs.
#[derive(Debug)]
pub(super) struct Staged {
    /// From a box. The operation holds pointers into it.
    stage: *mut Stage,
    output: Region,
    /// The stage's output did not start as a copy of the caller's, and is whole only on success.
    began_blank: bool,
    pile: *mut Pile,
}

// SAFETY: the pointers stand for a box and for exclusive borrows, all of plain bytes.
unsafe impl Send for Staged {}

/// Whether success means that member `own` has every byte of its output written, and none read.
fn fills_output(work: &Work<'_>, own: u32) -> bool {
    let leave_no_gap = |spans: &[Range<usize>]| {
        let end = spans.iter().try_fold(0, |end, span| (span.start == end).then_some(span.end));
        end.is_some_and(|end| end.checked_mul(work.output.unit) == Some(work.output.len))
    };
    match work.verb {
        Verb::Broadcast => own != work.root,
        _ if work.is_in_place => false,
        Verb::Gather | Verb::Reduce => own == work.root,
        Verb::GatherVarying => own == work.root && leave_no_gap(&work.receives),
        Verb::AllgatherVarying | Verb::AllToAllVarying => leave_no_gap(&work.receives),
        Verb::ExclusiveScan => own > 0,
        _ => true,
    }
}

impl Staged {
    /// The work of member `own`'s `call`, on copies of its buffers. It refers to nothing else.
    #[inline(always)]
    pub fn new(endpoint: &Endpoint, own: u32, call: Call<'_>) -> (Work<'static>, Self) {
        let mut work = call.0.into_owned();
        let stage = Box::into_raw(endpoint.spare_stage.take().unwrap_or_default());
        let began_blank = fills_output(&work, own);
        // A broadcast's root only reads its buffer.
        let is_unchanged = work.verb == Verb::Broadcast && !began_blank;
        let output = if is_unchanged { Region::of::<u8>(&[]) } else { work.output };
        let staged = Self { stage, output, began_blank, pile: work.pile };
        let copy_of = |region: Region, pile: &mut Pile, is_blank: bool| {
            let copy = Region { start: pile.room(region.len), ..region };
            if !is_blank {
                // SAFETY: the call borrows the region, and the copy is as long.
                unsafe { copy.put(0, region.get(0, region.len)) };
            }
            copy
        };
        // SAFETY: the stage has just come from its box.
        unsafe {
            work.output = copy_of(work.output, &mut (*stage).output, began_blank);
            work.input = match work.is_in_place {
                true => work.output,
                false => copy_of(work.input, &mut (*stage).input, false),
            };
            if !work.pile.is_null() {
                work.pile = &raw mut (*stage).concatenation;
            }
        }
        (work, staged)
    }

    /// Writes the output of an operation that has come to `result`.
    ///
    /// # Safety
    /// The operation must be done, and the call's borrows must still hold.
    #[inline]
    pub unsafe fn deliver(self, endpoint: &Endpoint, result: &Result<()>) {
        // SAFETY: the caller's promise.
        let (mut stage, pile) = unsafe { (Box::from_raw(self.stage), self.pile.as_mut()) };
        if result.is_ok() || !self.began_blank {
            // SAFETY: as above.
            unsafe { self.output.put(0, &stage.output.bytes()[..self.output.len]) };
        }
        if let Some(pile) = pile {
            *pile = std::mem::take(&mut stage.concatenation);
        }
        if stage.input.capacity() + stage.output.capacity() <= Pile::MOST_KEPT {
            endpoint.spare_stage.replace(Some(stage));
        }
    }

    /// # Safety
    /// The operation must be done.
    pub unsafe fn discard(self) {
        drop(Orphan(self.stage));
    }

    /// Leaves the stage to the operation, which nobody will collect.
    pub fn orphan(self, visit: &mut Visit<'_>, id: TaskId) {
        visit.groups().orphan(id, Box::new(Orphan(self.stage)));
    }
}

/// Frees the stage of an operation that nobody waits for.
struct Orphan(*mut Stage);

// SAFETY: a stage is plain bytes, and this is its one owner.
unsafe impl Send for Orphan {}

impl Drop for Orphan {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its operation is done or its endpoint gone.
        drop(unsafe { Box::from_raw(self.0) });
    }
}
