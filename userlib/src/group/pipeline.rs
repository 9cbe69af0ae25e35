//! Group pipelines: stages on members, whose outputs all see after every step.

use super::metronome::pause_until;
use super::{Concatenation, Group, Metronome};
use crate::collective::mix;
use crate::{Error, Result};
use std::time::{Duration, Instant};
use unisono_uapi::Rank;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// When a pipeline takes its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// As soon as every stage has finished the last.
    Barrier,
    /// At this period from an aligned start. After a step that overruns, the next starts at once.
    Period(Duration),
}

/// What a member says of a stage in a step's message. `len` bytes of output follow.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    stage: U32,
    /// The member that is to have the stage from now on, or [`OUTPUT`].
    assignee: U32,
    len: U64,
}

const OUTPUT: u32 = u32::MAX;

/// Stages that run side by side, each on what all produced in the step before.
#[derive(Debug)]
pub struct Pipeline<'g, 'e> {
    group: &'g Group<'e>,
    owners: Vec<Rank>,
    outputs: Vec<Vec<u8>>,
    /// The period, and when the next step is due.
    beat: Option<(Duration, Instant)>,
    steps: u64,
    overruns: u64,
    /// This member's part of the next message.
    records: Vec<u8>,
    output: Vec<u8>,
    message: Concatenation<u8>,
}

impl<'g, 'e> Pipeline<'g, 'e> {
    /// A pipeline with a stage for each of `owners`. All members call it, with the same arguments.
    pub fn new(group: &'g Group<'e>, owners: &[Rank], pace: Pace) -> Result<Self> {
        let period = if let Pace::Period(period) = pace { Some(period) } else { None };
        let numbers = owners.iter().map(|owner| owner.0.into());
        group
            .check_all_say("pipeline", mix(numbers.chain(period.map(|it| it.as_nanos() as u64))))?;
        owners.iter().try_for_each(|&owner| check_member(group, owner))?;
        if period.is_some() {
            Metronome::new(group)?.start()?;
        }
        Ok(Self {
            group,
            owners: owners.into(),
            outputs: vec![Vec::new(); owners.len()],
            beat: period.map(|period| (period, Instant::now())),
            steps: 0,
            overruns: 0,
            records: Vec::new(),
            output: Vec::new(),
            message: Concatenation::default(),
        })
    }

    /// The member that runs each stage.
    pub fn owners(&self) -> &[Rank] {
        &self.owners
    }

    /// Each stage's output of the last step. Before the first, all are empty.
    pub fn outputs(&self) -> &[Vec<u8>] {
        &self.outputs
    }

    /// The steps taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The steps that ended on this member after the next was due.
    pub fn overruns(&self) -> u64 {
        self.overruns
    }

    /// Moves `stage` to `member`, for all, once the next step is over. Any member may ask; of
    /// several in one step, the highest rank prevails.
    pub fn reassign(&mut self, stage: usize, member: impl Into<Rank>) -> Result<()> {
        let member = member.into();
        check_member(self.group, member)?;
        if stage >= self.owners.len() {
            return Err(Error::BadCall(format!(
                "there is no stage {stage} among {}",
                self.owners.len()
            )));
        }
        let record =
            Record { stage: (stage as u32).into(), assignee: member.0.into(), len: 0.into() };
        self.records.extend(record.as_bytes());
        Ok(())
    }

    /// Takes a step. `work` gets each of this member's stages, all outputs of the step before, and
    /// an empty vector for the stage's own. One group message then brings all outputs to all.
    pub fn step(&mut self, mut work: impl FnMut(usize, &[Vec<u8>], &mut Vec<u8>)) -> Result<()> {
        self.beat.iter().for_each(|&(_, due)| pause_until(self.group, due));
        for stage in (0..self.owners.len()).filter(|&stage| self.owners[stage] == self.group.rank) {
            self.output.clear();
            work(stage, &self.outputs, &mut self.output);
            let len = (self.output.len() as u64).into();
            let record = Record { stage: (stage as u32).into(), assignee: OUTPUT.into(), len };
            self.records.extend_from_slice(record.as_bytes());
            self.records.extend_from_slice(&self.output);
        }
        let sent = self.group.concat(&self.records, &mut self.message);
        self.records.clear();
        sent?;
        for member in 0..self.group.size() {
            let unreadable =
                || Error::BadCall(format!("rank {member} is not in a step of this pipeline"));
            self.read_records(Rank(member)).ok_or_else(unreadable)?;
        }
        self.steps += 1;
        if let Some((period, due)) = &mut self.beat {
            *due += *period;
            self.overruns += u64::from(Instant::now() > *due);
        }
        Ok(())
    }

    fn read_records(&mut self, member: Rank) -> Option<()> {
        let mut rest = &self.message[member];
        while !rest.is_empty() {
            let (Record { stage, assignee, len }, after) = Record::read_from_prefix(rest).ok()?;
            let (stage, output) = (stage.get() as usize, after.get(..len.get() as usize)?);
            rest = &after[output.len()..];
            match assignee.get() {
                OUTPUT => output.clone_into(self.outputs.get_mut(stage)?),
                owner if owner < self.group.size() => *self.owners.get_mut(stage)? = Rank(owner),
                _ => return None,
            }
        }
        Some(())
    }
}

fn check_member(group: &Group<'_>, member: Rank) -> Result<()> {
    let fault = || Error::BadCall(format!("rank {member} is not in a group of {}", group.size()));
    (member.0 < group.size()).then_some(()).ok_or_else(fault)
}
