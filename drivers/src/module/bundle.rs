//! Reading, writing and merging bundles: what runs of members have contributed to one round.

use super::Fault;
use super::overlay::{Kernel, are_siblings};
use std::ops::Range;
use unisono_uapi::group::{OVERLAID, Piece, Signature};
use zerocopy::{FromBytes, IntoBytes};

const MALFORMED: Fault = "it sent a malformed contribution";

/// What consecutive members that agree have contributed.
#[derive(Clone, Debug)]
pub struct Run<'a> {
    /// Their ranks in the group.
    pub members: Range<u32>,
    /// Their operation.
    pub signature: Signature,
    /// The length that each has declared.
    pub declared: u64,
    /// Whether `body` is their overlay, and not their payloads back to back.
    pub is_overlaid: bool,
    /// What they sent.
    pub body: &'a [u8],
}

impl<'a> Run<'a> {
    /// The payload of `member`, which must be in the run.
    #[inline]
    pub fn payload(&self, member: u32) -> &'a [u8] {
        let each = self.each();
        &self.body[(member - self.members.start) as usize * each..][..each]
    }

    #[inline]
    fn each(&self) -> usize {
        match self.members.len() {
            1 => self.body.len(),
            count => self.body.len() / count,
        }
    }

    fn piece(&self) -> Piece {
        Piece {
            first: (self.members.start as u16).into(),
            last: ((self.members.end - 1) as u16).into(),
            bytes: (self.body.len() as u32).into(),
            signature: (self.signature.0 | if self.is_overlaid { OVERLAID } else { 0 }).into(),
            declared: self.declared.into(),
        }
    }

    /// Appends the run to `bundle`.
    pub fn write(&self, bundle: &mut Vec<u8>) {
        bundle.extend_from_slice(self.piece().as_bytes());
        bundle.extend_from_slice(self.body);
        pad(bundle);
    }

    fn kernel(&self) -> Option<Kernel> {
        Some(Kernel::new(self.signature.op()?, self.signature.element()?))
    }

    /// Whether `next` can become part of this run.
    fn absorbs(&self, next: &Run<'_>, members: u32) -> bool {
        let agrees = self.members.end == next.members.start
            && (self.signature, self.declared) == (next.signature, next.declared)
            && self.is_overlaid == next.is_overlaid;
        agrees
            && match self.is_overlaid {
                false => self.each() == next.each(),
                true => self.kernel().is_some_and(|kernel| {
                    kernel.is_exact || are_siblings(&self.members, &next.members, members)
                }),
            }
    }
}

fn pad(bundle: &mut Vec<u8>) {
    bundle.resize(bundle.len().next_multiple_of(8), 0);
}

/// The first run, and what follows it.
#[inline]
fn split(bundle: &[u8]) -> Option<(Run<'_>, &[u8])> {
    let (piece, rest) = Piece::read_from_prefix(bundle).ok()?;
    let bytes = piece.bytes.get() as usize;
    let run = Run {
        members: piece.first.get().into()..u32::from(piece.last.get()) + 1,
        signature: Signature(piece.signature.get() & !OVERLAID),
        declared: piece.declared.get(),
        is_overlaid: piece.signature.get() & OVERLAID != 0,
        body: rest.get(..bytes)?,
    };
    Some((run, rest.get(bytes.next_multiple_of(8)..)?))
}

/// The runs of a bundle that has been [checked](check).
#[inline]
pub fn runs(mut bundle: &[u8]) -> impl Iterator<Item = Run<'_>> + Clone {
    std::iter::from_fn(move || {
        let run;
        (run, bundle) = split(bundle)?;
        Some(run)
    })
}

/// Checks a bundle from a peer, and returns how many of the group's `members` are in it.
pub fn check(mut bundle: &[u8], members: u32) -> Result<u32, Fault> {
    let (mut next, mut count) = (0, 0);
    while !bundle.is_empty() {
        let run;
        (run, bundle) = split(bundle).ok_or(MALFORMED)?;
        let Range { start, end } = run.members;
        let is_sound = next <= start
            && start < end
            && end <= members
            && match run.is_overlaid {
                true => run.body.len() as u64 == run.declared,
                false => run.body.len().is_multiple_of(run.members.len()),
            };
        if !is_sound {
            return Err(MALFORMED);
        }
        (next, count) = (end, count + end - start);
    }
    if count > 0 { Ok(count) } else { Err(MALFORMED) }
}

/// Merges checked bundles, and keeps its lists for the next time.
#[derive(Debug, Default)]
pub struct Merger {
    /// Each run's first member, and where it lies in the input.
    order: Vec<(u32, usize)>,
    /// Where the runs lie in the output.
    stack: Vec<usize>,
}

impl Merger {
    /// Replaces `out` by the merger of the bundles at `spans` of `input`. Complete subtrees are
    /// overlaid, and the rest is passed on. Returns how many members are in it.
    pub fn merge(
        &mut self,
        input: &[u8],
        spans: impl Iterator<Item = Range<usize>>,
        members: u32,
        out: &mut Vec<u8>,
    ) -> Result<u32, Fault> {
        self.order.clear();
        for Range { mut start, end } in spans {
            while let Some((run, rest)) = split(&input[start..end]) {
                self.order.push((run.members.start, start));
                start = end - rest.len();
            }
        }
        self.order.sort_unstable();
        self.stack.clear();
        out.clear();
        let (mut next, mut count) = (0, 0);
        for (run, _) in self.order.iter().filter_map(|&(_, at)| split(&input[at..])) {
            if run.members.start < next {
                return Err("it sent the contribution of a member that another has sent");
            }
            (next, count) = (run.members.end, count + run.members.len() as u32);
            self.stack.push(out.len());
            run.write(out);
            while let [.., left, right] = self.stack[..]
                && join(out, left, right, members)
            {
                self.stack.pop();
            }
        }
        Ok(count)
    }
}

/// Makes one of the last two runs of `bundle`, if they allow it.
fn join(bundle: &mut Vec<u8>, left_at: usize, right_at: usize, members: u32) -> bool {
    let [left, right] = [left_at, right_at].map(|at| split(&bundle[at..]).map(|(run, _)| run));
    let Some((left, right)) = left.zip(right).filter(|(left, right)| left.absorbs(right, members))
    else {
        return false;
    };
    let (mut piece, added) = (left.piece(), right.body.len());
    let kernel = left.kernel().filter(|_| left.is_overlaid);
    let (left_body, right_body) = (left_at + size_of::<Piece>(), right_at + size_of::<Piece>());
    piece.last = right.piece().last;
    if let Some(kernel) = kernel {
        let (before, after) = bundle.split_at_mut(right_body);
        kernel.onto(&mut before[left_body..][..added], &after[..added]);
    } else {
        bundle.copy_within(right_body..right_body + added, left_body + piece.bytes.get() as usize);
        piece.bytes += added as u32;
    }
    bundle[left_at..left_body].copy_from_slice(piece.as_bytes());
    bundle.truncate(left_body + piece.bytes.get() as usize);
    pad(bundle);
    true
}
