//! Each collective, as a value to be run in any form and as a blocking method.

use super::operator::element_of;
use super::{Concatenation, Group, Operator};
use crate::collective::Work;
use crate::protocol::Region;
use crate::{Plain, Result};
use std::ops::Range;
use unisono_uapi::Rank;
use unisono_uapi::group::Verb;

/// One operation with its buffers, for [`Group::run`], [`run_until`](Group::run_until),
/// [`start`](Group::start) or [`overlap`](Group::overlap).
///
/// Roots are ranks in the group. A buffer that only the root uses may be empty elsewhere. `spans`
/// has each member's range of the buffer, in elements. After an error, outputs hold anything.
#[derive(Debug)]
#[must_use = "a call does nothing until a group runs it"]
pub struct Call<'a>(pub(super) Work<'a>);

impl<'a> Call<'a> {
    #[inline(always)]
    fn of<T: Plain>(verb: Verb, input: &'a [T], output: &'a mut [T]) -> Self {
        Self(Work::new(verb, element_of::<T>(), Region::of(input), Region::of_mut(output)))
    }

    #[inline(always)]
    fn within<T: Plain>(verb: Verb, data: &'a mut [T]) -> Self {
        let data = Region::of_mut(data);
        Self(Work { is_in_place: true, ..Work::new(verb, element_of::<T>(), data, data) })
    }

    /// Takes the place of a call whose arguments are bad, so that the other members learn of it.
    pub(super) fn refused(fault: String) -> Self {
        Self(Work { fault: Some(fault.into()), ..Work::bare(Verb::Invalid) })
    }

    #[inline(always)]
    fn rooted(mut self, root: impl Into<Rank>) -> Self {
        self.0.root = root.into().0;
        self
    }

    #[inline(always)]
    fn with<T>(mut self, operator: impl Into<Operator<T>>) -> Self {
        let Operator { rule, element, .. } = operator.into();
        (self.0.rule, self.0.element) = (Some(rule), element);
        self
    }

    #[inline(always)]
    fn sending(mut self, spans: &'a [Range<usize>]) -> Self {
        self.0.sends = spans.into();
        self
    }

    #[inline(always)]
    fn receiving(mut self, spans: &'a [Range<usize>]) -> Self {
        self.0.receives = spans.into();
        self
    }

    fn piled<T>(mut self, into: &'a mut Concatenation<T>) -> Self {
        self.0.pile = &raw mut into.pile;
        self
    }
}

/// The spans of parts with these `counts`, back to back.
pub fn packed(counts: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0usize;
    let next = |count| {
        let start = end;
        end = end.saturating_add(count);
        start..end
    };
    counts.into_iter().map(next).collect()
}

macro_rules! collectives {
    ($($(#[$doc:meta])* fn $name:ident $(<$t:ident>)? ($($argument:ident: $type:ty),*) $body:block)*) => {
        impl<'a> Call<'a> {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name$(<$t: Plain>)?($($argument: $type),*) -> Self $body
        )*}

        /// The blocking form of each [`Call`].
        #[allow(clippy::needless_lifetimes, clippy::extra_unused_lifetimes, reason = "one list declares both forms")]
        impl Group<'_> {$(
            $(#[$doc])*
            #[inline(always)]
            pub fn $name<'a $(, $t: Plain)?>(&self, $($argument: $type),*) -> Result<()> {
                self.run(Call::$name($($argument),*))
            }
        )*}
    };
}

collectives! {
    /// Ends when every member has started it.
    fn barrier() { Self(Work::bare(Verb::Barrier)) }

    /// Copies the root's `data` to every member's.
    fn broadcast<T>(root: impl Into<Rank>, data: &'a mut [T]) {
        Self::within(Verb::Broadcast, data).rooted(root)
    }

    /// Gives the root all inputs, back to back.
    fn gather<T>(root: impl Into<Rank>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::Gather, input, output).rooted(root)
    }

    /// A gather in which the root's `data` has its own part in place, and the others' is their input.
    fn gather_in_place<T>(root: impl Into<Rank>, data: &'a mut [T]) {
        Self::within(Verb::Gather, data).rooted(root)
    }

    /// Gives the root each member's input, in that member's span of the output.
    fn gather_varying<T>(
        root: impl Into<Rank>, input: &'a [T], output: &'a mut [T], spans: &'a [Range<usize>]
    ) {
        Self::of(Verb::GatherVarying, input, output).rooted(root).receiving(spans)
    }

    /// A varying gather in which the root's `data` has its own part in place.
    fn gather_varying_in_place<T>(root: impl Into<Rank>, data: &'a mut [T], spans: &'a [Range<usize>]) {
        Self::within(Verb::GatherVarying, data).rooted(root).receiving(spans)
    }

    /// Gives each member an equal part of the root's input.
    fn scatter<T>(root: impl Into<Rank>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::Scatter, input, output).rooted(root)
    }

    /// A scatter in which the root's `data` is the input and stays, and the others' is their output.
    fn scatter_in_place<T>(root: impl Into<Rank>, data: &'a mut [T]) {
        Self::within(Verb::Scatter, data).rooted(root)
    }

    /// Gives each member its span of the root's input.
    fn scatter_varying<T>(
        root: impl Into<Rank>, input: &'a [T], spans: &'a [Range<usize>], output: &'a mut [T]
    ) {
        Self::of(Verb::ScatterVarying, input, output).rooted(root).sending(spans)
    }

    /// A varying scatter in which the root's `data` is the input and stays.
    fn scatter_varying_in_place<T>(root: impl Into<Rank>, data: &'a mut [T], spans: &'a [Range<usize>]) {
        Self::within(Verb::ScatterVarying, data).rooted(root).sending(spans)
    }

    /// Gives every member all inputs, back to back.
    fn allgather<T>(input: &'a [T], output: &'a mut [T]) { Self::of(Verb::Allgather, input, output) }

    /// An allgather in which each member's `data` has its own part in place.
    fn allgather_in_place<T>(data: &'a mut [T]) { Self::within(Verb::Allgather, data) }

    /// Gives every member each one's input, in that one's span of the output.
    fn allgather_varying<T>(input: &'a [T], output: &'a mut [T], spans: &'a [Range<usize>]) {
        Self::of(Verb::AllgatherVarying, input, output).receiving(spans)
    }

    /// A varying allgather in which each member's `data` has its own part in place.
    fn allgather_varying_in_place<T>(data: &'a mut [T], spans: &'a [Range<usize>]) {
        Self::within(Verb::AllgatherVarying, data).receiving(spans)
    }

    /// The concatenated group message: all inputs in rank order, of lengths that only their
    /// senders need know.
    fn concat<T>(input: &'a [T], output: &'a mut Concatenation<T>) {
        Self::of(Verb::AllgatherVarying, input, &mut []).piled(output)
    }

    /// Gives part `j` of member `i`'s input to member `j`, as part `i` of its output.
    fn all_to_all<T>(input: &'a [T], output: &'a mut [T]) { Self::of(Verb::AllToAll, input, output) }

    /// Gives span `j` of member `i`'s input to member `j`, in span `i` of its output.
    fn all_to_all_varying<T>(
        input: &'a [T], input_spans: &'a [Range<usize>],
        output: &'a mut [T], output_spans: &'a [Range<usize>]
    ) {
        Self::of(Verb::AllToAllVarying, input, output).sending(input_spans).receiving(output_spans)
    }

    /// Gives the root the overlay of all inputs.
    fn reduce<T>(root: impl Into<Rank>, op: impl Into<Operator<T>>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::Reduce, input, output).rooted(root).with(op)
    }

    /// A reduce whose result replaces the root's input.
    fn reduce_in_place<T>(root: impl Into<Rank>, op: impl Into<Operator<T>>, data: &'a mut [T]) {
        Self::within(Verb::Reduce, data).rooted(root).with(op)
    }

    /// The overlaid group message: gives every member the overlay of all inputs.
    fn allreduce<T>(op: impl Into<Operator<T>>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::Allreduce, input, output).with(op)
    }

    /// An allreduce whose result replaces the input.
    fn allreduce_in_place<T>(op: impl Into<Operator<T>>, data: &'a mut [T]) {
        Self::within(Verb::Allreduce, data).with(op)
    }

    /// Gives each member an equal part of the overlay.
    fn reduce_scatter<T>(op: impl Into<Operator<T>>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::ReduceScatter, input, output).with(op)
    }

    /// Gives each member its count of the overlay's elements, in rank order.
    fn reduce_scatter_varying<T>(
        op: impl Into<Operator<T>>, input: &'a [T], counts: &[usize], output: &'a mut [T]
    ) {
        let mut call = Self::of(Verb::ReduceScatter, input, output).with(op);
        call.0.sends = packed(counts.iter().copied()).into();
        call
    }

    /// Gives each member the overlay of the inputs up to and with its own.
    fn scan<T>(op: impl Into<Operator<T>>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::Scan, input, output).with(op)
    }

    /// A scan whose result replaces the input.
    fn scan_in_place<T>(op: impl Into<Operator<T>>, data: &'a mut [T]) {
        Self::within(Verb::Scan, data).with(op)
    }

    /// Gives each member the overlay of the inputs before its own. The first's output stays as it is.
    fn exclusive_scan<T>(op: impl Into<Operator<T>>, input: &'a [T], output: &'a mut [T]) {
        Self::of(Verb::ExclusiveScan, input, output).with(op)
    }

    /// An exclusive scan whose result replaces the input.
    fn exclusive_scan_in_place<T>(op: impl Into<Operator<T>>, data: &'a mut [T]) {
        Self::within(Verb::ExclusiveScan, data).with(op)
    }
}
