//! Saying which members called what, when they disagree.

use super::work::is_varying;
use crate::{Disagreement, Error};
use std::fmt::Write;
use std::ops::Range;
use unisono_drivers::module::bundle::Run;
use unisono_uapi::Rank;
use unisono_uapi::group::{Signature, Verb};

/// The most opinions that an error spells out, and the most runs of ranks for each.
const MOST_LISTED: usize = 8;

/// A verb as the method that it comes from.
pub fn name(verb: Verb) -> String {
    let mut name = String::new();
    for letter in format!("{verb:?}").chars() {
        name.extend((letter.is_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}

fn describe(signature: Signature, declared: Option<u64>) -> String {
    use Verb::*;
    let verb = match signature.verb() {
        None | Some(More) => return "another operation".into(),
        Some(Leave) => return "dropping or shrinking the group".into(),
        Some(Invalid) => return "a call with bad arguments".into(),
        Some(Barrier) => return "barrier".into(),
        Some(verb) => verb,
    };
    let mut text = name(verb);
    if let Some(op) = signature.op() {
        _ = write!(text, " ({op:?})");
    }
    if let Some(bytes) = declared {
        _ = write!(text, " on {bytes} bytes");
    }
    _ = match signature.element() {
        Some(element) => write!(text, " of {}", format!("{element:?}").to_lowercase()),
        None if verb == ReduceScatter => write!(text, " of its own type"),
        None => write!(text, " of its own {}-byte type", signature.check()),
    };
    if matches!(verb, Broadcast | Gather | GatherVarying | Scatter | ScatterVarying | Reduce) {
        _ = write!(text, " with root {}", signature.root());
    }
    if verb == ReduceScatter && signature.check() != 0 {
        _ = write!(text, " with counts that hash to {:04x}", signature.check());
    }
    text
}

fn list(runs: &[Range<u32>]) -> String {
    let one = |run: &Range<u32>| match run.len() {
        1 => run.start.to_string(),
        _ => format!("{}-{}", run.start, run.end - 1),
    };
    let shown: Vec<_> = runs.iter().take(MOST_LISTED).map(one).collect();
    let plural = if matches!(runs, [only] if only.len() == 1) { "" } else { "s" };
    format!(
        "rank{plural} {}{}",
        shown.join(", "),
        if runs.len() > MOST_LISTED { ", ..." } else { "" }
    )
}

fn error(operation: u64, dissenters: Vec<Rank>, text: String) -> Error {
    Error::Disagreement(Box::new(Disagreement { operation, dissenters, text }))
}

/// Fails unless all `runs` have this `signature`, and this length if one is `declared`.
pub fn check<'a>(
    operation: u64,
    runs: impl Iterator<Item = Run<'a>> + Clone,
    signature: Signature,
    declared: Option<u64>,
) -> crate::Result<()> {
    let agrees =
        |run: Run<'_>| run.signature == signature && declared.is_none_or(|it| it == run.declared);
    if runs.clone().all(agrees) { Ok(()) } else { Err(among(operation, runs)) }
}

/// The error for the opening round of `operation`, which is the same on every member.
#[cold]
pub fn among<'a>(operation: u64, runs: impl Iterator<Item = Run<'a>>) -> Error {
    let mut opinions = std::collections::BTreeMap::<_, Vec<Range<u32>>>::new();
    for Run { members, signature, declared, .. } in runs {
        let declared = Some(declared).filter(|_| !signature.verb().is_some_and(is_varying));
        let holders = opinions.entry((signature.0, declared)).or_default();
        match holders.last_mut().filter(|last| last.end == members.start) {
            Some(last) => last.end = members.end,
            None => holders.push(members),
        }
    }
    let mut opinions: Vec<_> = opinions.into_iter().collect();
    let weight = |holders: &[Range<u32>]| holders.iter().map(Range::len).sum::<usize>();
    opinions.sort_by_key(|(_, holders)| (std::cmp::Reverse(weight(holders)), holders[0].start));
    let minorities =
        opinions.iter().skip(1).flat_map(|(_, holders)| holders.iter().cloned().flatten());
    let mut dissenters: Vec<_> = minorities.map(Rank).collect();
    dissenters.sort_unstable();
    let sentences =
        opinions.iter().take(MOST_LISTED).map(|&((signature, declared), ref holders)| {
            format!("{}: {}", list(holders), describe(Signature(signature), declared))
        });
    error(operation, dissenters, sentences.collect::<Vec<_>>().join("; "))
}

/// The error for a part of another length than its receiver expects.
#[cold]
pub fn on_length(
    operation: u64,
    (sender, sent): (u32, usize),
    (receiver, expected): (u32, usize),
) -> Error {
    let text = format!("rank {sender} sends {sent} bytes where rank {receiver} expects {expected}");
    error(operation, vec![Rank(sender)], text)
}
