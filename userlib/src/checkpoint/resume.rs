//! Opening a job's checkpoints: finding the newest that is whole on every rank, and loading it.

use super::accord::Accord;
use super::fault::{Cause, Fault, text};
use super::file::{Messages, Reader};
use super::piece::Piece;
use super::shelf::{Shelf, Stage};
use super::{Checkpoints, Registry};
use crate::settings::Resume;
use crate::{Endpoint, Result, Settings};
use std::io::Write;
use std::path::Path;
use unisono_uapi::Rank;

/// What a file has given, beside the state.
struct Loaded {
    launch: u64,
    messages: Messages,
}

impl<S> Registry<S> {
    /// Opens the job's checkpoints, with the settings of the environment. Every rank calls it, with
    /// no message in flight.
    ///
    /// If the job resumes, `state` is overwritten with that of the checkpoint, and the messages
    /// that were then in flight can be received. After an error it may be partly overwritten.
    pub fn open<'e>(self, endpoint: &'e Endpoint, state: &mut S) -> Result<Checkpoints<'e, S>> {
        self.open_with(endpoint, &Settings::from_environment()?, state)
    }

    /// Like [`open`](Self::open), with settings that the program chose.
    pub fn open_with<'e>(
        self,
        endpoint: &'e Endpoint,
        settings: &Settings,
        state: &mut S,
    ) -> Result<Checkpoints<'e, S>> {
        let mut accord = Accord::new(endpoint)?;
        let piece = Piece::current(endpoint, &settings.checkpoint_dir);
        let opened = accord.come_to_rest()?.and_then(|()| {
            if let Some((key, _)) = endpoint.visit().core.queued_messages().first() {
                return Err(Cause::EarlyMessage { from: key.peer });
            }
            self.check()?;
            let shelf = Shelf::open(&piece.directory(), endpoint.rank())?;
            Ok((shelf.files()?, shelf, unisono_drivers::random().map_or(0, u64::from_le_bytes)))
        });
        let (files, shelf, launch) = accord.agree(opened)?;
        let [launch, latest] = accord.greatest([launch, files.last().map_or(0, |it| it.0)])?;
        let mut checkpoints = Checkpoints {
            registry: self,
            accord,
            piece,
            shelf,
            launch,
            latest,
            whole: Vec::new(),
            most_kept: settings.checkpoints_kept.max(1),
            resumed_from: None,
        };
        checkpoints.resume(&files, settings.resume, state)?;
        Ok(checkpoints)
    }

    /// Loads one file, whichever job it is of. It is for the fuzz target.
    #[doc(hidden)]
    pub fn read_file(&self, path: &Path, state: &mut S) -> Result<(), Cause> {
        let (mut reader, head) = Reader::open(path)?;
        self.load(state, &head.parts, &mut reader)?;
        reader.end(head.size).map(drop)
    }
}

impl<S> Checkpoints<'_, S> {
    fn resume(&mut self, files: &[(u64, Stage)], resume: Resume, state: &mut S) -> Result<()> {
        let committed = files.iter().filter(|(_, stage)| *stage == Stage::Committed).map(|it| it.0);
        if let Some(fault) =
            self.accord.first_fault(self.objection(committed.clone().next_back(), resume))?
        {
            return Err(fault.into());
        }
        let (mut bound, mut first_damage) = (u64::MAX, None::<Fault>);
        loop {
            let own = committed.clone().rfind(|&number| number < bound).unwrap_or(0);
            let [number @ (1..)] = self.accord.greatest([own])? else { break };
            let is_partial = own != number && files.contains(&(number, Stage::Partial));
            let path =
                self.shelf.path(number, if is_partial { Stage::Partial } else { Stage::Committed });
            let loaded = self.load(&path, number, resume, state);
            match self.agree_on_load(&path, loaded)? {
                Ok(messages) => {
                    for (key, payload) in messages {
                        self.endpoint().visit().core.requeue(key, &payload);
                    }
                    self.whole =
                        committed.filter(|&older| older < number).chain([number]).collect();
                    self.resumed_from = Some(number);
                    self.say(format_args!("resuming from checkpoint {number}"));
                    return self.tidy(is_partial.then_some(number));
                }
                Err(damage) => {
                    self.say(format_args!("passing over checkpoint {number}: {damage}"));
                    (bound, first_damage) = (number, first_damage.or(Some(damage)));
                }
            }
        }
        if let Some(damage) = first_damage {
            return Err(damage.into());
        }
        // One rank of each host looks, so that the work grows no faster than the job.
        let (group, rank) = (&self.accord.group, self.endpoint().rank());
        let is_first = rank == Rank(0) || group.host_of(rank.0 - 1) != group.host_of(rank);
        let stray = is_first.then(|| self.shelf.any_ranks_file()).flatten().map(|path| text(&path));
        self.accord.agree(stray.map_or(Ok(()), |path| match resume {
            Resume::Never => Err(Cause::Occupied { path }),
            _ => Err(Cause::Misplaced { path }),
        }))?;
        self.latest = 0;
        self.tidy(None)
    }

    fn objection(&self, newest: Option<u64>, resume: Resume) -> Option<Cause> {
        let path = self.shelf.path(newest.filter(|_| resume == Resume::Never)?, Stage::Committed);
        Some(Cause::Occupied { path: text(&path) })
    }

    /// Commits the file that was left half-way there, and deletes those that never got so far.
    fn tidy(&self, uncommitted: Option<u64>) -> Result<()> {
        let commit = |number| self.shelf.restage([number], Stage::Committed);
        self.accord.agree(uncommitted.map_or(Ok(()), commit))?;
        self.shelf.retain(|_, stage| stage == Stage::Committed);
        Ok(())
    }

    fn load(
        &self,
        path: &Path,
        number: u64,
        resume: Resume,
        state: &mut S,
    ) -> Result<Loaded, Cause> {
        let (mut reader, head) = Reader::open(path)?;
        let (rank, size, path) = (self.endpoint().rank(), self.endpoint().size(), text(path));
        if (head.number, head.rank) != (number, rank.0) {
            let why = format!("it is rank {}'s file of checkpoint {}", head.rank, head.number);
            return Err(reader.damage(why));
        } else if head.identity != self.registry.identity && resume != Resume::AnyCommand {
            return Err(Cause::OtherJob {
                path,
                then: head.identity,
                now: self.registry.identity.clone(),
            });
        } else if head.size != size {
            return Err(Cause::OtherSize { path, then: head.size, now: size });
        } else if head.is_big_endian != cfg!(target_endian = "big") {
            return Err(reader.misfit("it was written on a host of the other byte order"));
        }
        self.registry.load(state, &head.parts, &mut reader)?;
        Ok(Loaded { launch: head.launch, messages: reader.end(size)? })
    }

    /// This rank's messages, or the damage that sends all ranks on to an older checkpoint.
    fn agree_on_load(
        &self,
        path: &Path,
        loaded: Result<Loaded, Cause>,
    ) -> Result<Result<Messages, Fault>> {
        let loaded = self.accord.agree(match loaded {
            Err(damage @ Cause::Damaged { .. }) => Ok(Err(damage)),
            other => other.map(Ok),
        })?;
        if let Some(damage) = self.accord.first_fault(loaded.as_ref().err().cloned())? {
            return Ok(Err(damage));
        }
        let Loaded { launch, messages } =
            loaded.map_err(|cause| Fault { rank: self.endpoint().rank(), cause })?;
        let mut first = [launch];
        self.accord.group.broadcast(0, &mut first)?;
        let why = "it is from another run than rank 0's file".into();
        let stranger = (first != [launch]).then(|| Cause::Damaged { path: text(path), why });
        Ok(self.accord.first_fault(stranger)?.map_or(Ok(messages), Err))
    }

    fn say(&self, line: std::fmt::Arguments<'_>) {
        if self.endpoint().rank() == Rank(0) {
            let _ = std::io::stderr().write_all(format!("unisono: {line}\n").as_bytes());
        }
    }
}
