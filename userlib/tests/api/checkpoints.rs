//! Checkpoints: what comes back, and what is refused.

use crate::*;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use unisono::checkpoint::{Cause, Checkpoints, Registry};
use unisono::settings::Resume;
use unisono::testing::{run, run_with};
use unisono::{Any, Error, Label};

#[derive(Clone, Debug, Default, PartialEq)]
struct State {
    step: u64,
    notes: BTreeMap<String, i32>,
    cells: Vec<f64>,
    corner: [u16; 3],
}

fn state_at(step: u64) -> State {
    let (notes, cells) = ([("é".into(), -7)].into(), vec![0.5; step as usize]);
    State { step, notes, cells, corner: [1, 2, step as u16] }
}

fn registry() -> Registry<State> {
    Registry::<State>::new()
        .identity("test")
        .value("step", |it| &mut it.step)
        .value("notes", |it| &mut it.notes)
        .vec("cells", |it| &mut it.cells)
        .slice("corner", |it| &mut it.corner)
}

fn settings(directory: &Path, resume: Resume) -> Settings {
    let mut settings = Settings::default();
    (settings.checkpoint_dir, settings.resume) = (directory.into(), resume);
    settings
}

fn open<'e>(endpoint: &'e Endpoint, directory: &Path) -> Result<(Checkpoints<'e, State>, State)> {
    let (settings, mut state) = (settings(directory, Resume::SameCommand), State::default());
    registry().open_with(endpoint, &settings, &mut state).map(|checkpoints| (checkpoints, state))
}

/// A directory in which `ranks` ranks have taken `count` checkpoints.
fn filled(ranks: u32, count: u64) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    run(ranks, |endpoint| {
        let (mut checkpoints, _) = open(endpoint, directory.path())?;
        endpoint.send(0, 9, b"kept")?;
        for step in 1..=count {
            assert_eq!(checkpoints.checkpoint(&mut state_at(step))?, step);
        }
        Ok(())
    });
    directory
}

fn file(directory: impl AsRef<Path>, rank: u32, number: u64) -> PathBuf {
    directory.as_ref().join(format!("rank-{rank}/{number:08}.checkpoint"))
}

fn listing(directory: impl AsRef<Path>, rank: u32) -> String {
    let entries = fs::read_dir(directory.as_ref().join(format!("rank-{rank}"))).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names.join(" ").replace("0000000", "")
}

/// The step that all ranks resume at, or the error that all get.
fn resumed(ranks: u32, directory: impl AsRef<Path> + Sync) -> std::result::Result<u64, String> {
    let outcomes = run(ranks, |endpoint| {
        let check = |(checkpoints, state): (Checkpoints<'_, State>, State)| {
            assert_eq!(state, checkpoints.resumed_from().map_or_else(State::default, state_at));
            state.step
        };
        Ok(open(endpoint, directory.as_ref()).map(check).map_err(|error| error.to_string()))
    });
    assert!(outcomes.iter().all(|it| *it == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

#[track_caller]
fn cause<T>(outcome: Result<T>) -> (u32, Cause) {
    let Err(Error::Checkpoint(fault)) = outcome else { panic!("{:?}", outcome.err()) };
    (fault.rank.0, fault.cause)
}

#[test]
fn messages_in_flight_are_received_once_and_in_order_with_or_without_a_restart() {
    // The short ones at the end find no credit left.
    let lengths = || SIZES.into_iter().filter(|&len| len < 5 << 20).chain(0..300);
    let label = |len: usize| Label::new(len as u32 % 2, len as u64);
    let receive_all = |endpoint: &Endpoint, from: Rank| -> Result<()> {
        for len in lengths() {
            let (status, bytes) = endpoint.recv_vec::<u8>(from, Any.within(len as u32 % 2))?;
            assert!(status.tag.0 == len as u64 && bytes == payload(len));
        }
        assert_eq!(endpoint.recv_vec::<u8>(from, Any)?.1, b"later");
        Ok(())
    };
    for driver in [Driver::Shm, Driver::Udp] {
        let directory = tempfile::tempdir().unwrap();
        // The second run saves again what it was given back.
        for run in 0..3 {
            run_with(2, &with_driver(driver), |endpoint| {
                let (mut checkpoints, _) = open(endpoint, directory.path())?;
                let mut sends = Vec::new();
                for to in endpoint.ranks().filter(|_| run == 0) {
                    for len in lengths() {
                        sends.push(endpoint.isend(to, label(len), payload(len))?);
                    }
                }
                if run < 2 {
                    checkpoints.checkpoint(&mut state_at(1))?;
                }
                for to in endpoint.ranks() {
                    sends.push(endpoint.isend(to, 0, b"later".to_vec())?);
                }
                endpoint.ranks().try_for_each(|from| receive_all(endpoint, from))?;
                Ok(endpoint.wait_all(sends).map(drop)?)
            });
        }
    }
}

#[test]
fn a_rank_that_is_held_up_in_a_send_still_reaches_the_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    for is_again in [false, true] {
        run(2, |endpoint| {
            let (mut checkpoints, _) = open(endpoint, directory.path())?;
            if !is_again && endpoint.rank() == Rank(0) {
                endpoint.send(1, 0, &payload(1 << 20))?;
            }
            checkpoints.checkpoint(&mut state_at(1))?;
            if endpoint.rank() == Rank(1) {
                assert!(endpoint.recv_vec::<u8>(0, 0)?.1 == payload(1 << 20));
                assert!(endpoint.try_probe(Any, Any)?.is_none());
            }
            Ok(())
        });
    }
}

#[test]
fn what_a_restart_would_lose_or_repeat_is_refused_on_every_rank() {
    let directory = tempfile::tempdir().unwrap();
    run(2, |endpoint| {
        let (is_first, directory) = (endpoint.rank() == Rank(0), directory.path());
        if is_first {
            endpoint.send(1, 0, b"early")?;
        }
        assert_eq!(cause(open(endpoint, directory)), (1, Cause::EarlyMessage { from: Rank(0) }));
        let mut matched = (!is_first).then(|| endpoint.mprobe(0, 0)).transpose()?;
        assert_eq!(cause(open(endpoint, directory)), (1, Cause::OpenReceive));
        matched.iter_mut().try_for_each(|it| endpoint.recv_matched(it, &mut [0u8; 5]).map(drop))?;
        let (mut checkpoints, mut state) = open(endpoint, directory)?;
        let request = is_first.then(|| endpoint.irecv(1, 0, vec![0u8; 1])).transpose()?;
        assert_eq!(cause(checkpoints.checkpoint(&mut state)), (0, Cause::OpenReceive));
        drop(request);
        let mut mailbox = unisono::mailbox::Mailbox::unnamed(&*endpoint)?;
        mailbox.address().post("unread")?;
        assert_eq!(
            cause(checkpoints.checkpoint(&mut state)),
            (0, Cause::UnreadMail { from: Rank(0) })
        );
        mailbox.recv()?;
        checkpoints.checkpoint(&mut state)
    });
    assert_eq!(listing(&directory, 1), "3.checkpoint lock");
}

#[test]
fn another_job_s_checkpoints_are_named_and_left_alone() {
    let directory = filled(2, 3);
    let attempt = |resume, registry: fn() -> Registry<State>| {
        let settings = settings(directory.path(), resume);
        let open = |endpoint: &mut Endpoint| {
            let opened = registry().open_with(endpoint, &settings, &mut State::default());
            Ok(opened
                .map_or_else(|error| error.to_string(), |it| format!("{:?}", it.resumed_from())))
        };
        run(2, open).remove(1)
    };
    let (other, on) = (|| registry().identity("other"), Resume::SameCommand);
    for (said, words) in [
        (attempt(Resume::Never, registry), "00000003.checkpoint is a checkpoint of an earlier run"),
        (attempt(on, other), "was written by \"test\", and this is \"other\""),
        (attempt(on, || registry().value("new", |it| &mut it.step)), "it has no part \"new\""),
        (attempt(on, || registry().value("step", |it| &mut it.step)), "registered twice"),
        (attempt(on, || Registry::new().identity("test")), "\"step\" is not registered"),
        (resumed(1, &directory).unwrap_err(), "a job of 2 ranks, and this one has 1"),
        (resumed(3, &directory).unwrap_err(), "a job of 2 ranks, and this one has 3"),
        (attempt(Resume::AnyCommand, other), "Some(3)"),
    ] {
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(listing(&directory, 1), "2.checkpoint 3.checkpoint lock");
    fs::remove_dir_all(directory.path().join("rank-0")).unwrap();
    assert!(resumed(1, &directory).unwrap_err().contains("is another rank's checkpoint"));
    assert!(
        resumed(2, &directory)
            .unwrap_err()
            .contains("00000003.checkpoint is damaged: it is missing")
    );
    assert_eq!(listing(&directory, 1), "2.checkpoint 3.checkpoint lock");
}

#[test]
fn a_directory_serves_one_job_at_a_time_and_is_free_after_finish() {
    let directory = filled(1, 1);
    run(1, |endpoint| {
        let (checkpoints, _) = open(endpoint, directory.path())?;
        assert!(
            resumed(1, &directory).unwrap_err().contains("locked by a job that is still running")
        );
        checkpoints.finish()
    });
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn damage_to_one_file_sends_every_rank_back_to_the_checkpoint_before() {
    let directory = filled(2, 2);
    let mut bytes = fs::read(file(&directory, 1, 2)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file(&directory, 1, 2), bytes).unwrap();
    run(2, |endpoint| {
        let (mut checkpoints, mut state) = open(endpoint, directory.path())?;
        assert_eq!(state, state_at(1));
        if endpoint.rank() == Rank(0) {
            endpoint
                .ranks()
                .try_for_each(|from| endpoint.recv(from, 9, &mut [0u8; 4]).map(drop))?;
        }
        assert!(endpoint.try_probe(Any, Any)?.is_none());
        checkpoints.checkpoint(&mut state)
    });
    assert_eq!(listing(&directory, 0), "1.checkpoint 3.checkpoint lock");
    [1, 3].into_iter().for_each(|number| fs::write(file(&directory, 0, number), b"").unwrap());
    assert!(resumed(2, &directory).unwrap_err().contains("00000003.checkpoint is damaged"));
}

#[test]
fn a_checkpoint_counts_from_its_first_commit_and_only_with_its_own_files() {
    let directory = filled(2, 2);
    let demote = |rank| {
        let path = file(&directory, rank, 2);
        fs::rename(&path, path.with_extension("partial")).unwrap();
    };
    demote(0);
    assert_eq!(resumed(2, &directory), Ok(2));
    fs::copy(file(&directory, 1, 1), file(&directory, 1, 2)).unwrap();
    assert_eq!(resumed(2, &directory), Ok(1));
    let twin = filled(2, 2);
    fs::copy(file(&twin, 1, 2), file(&directory, 1, 2)).unwrap();
    assert_eq!(resumed(2, &directory), Ok(1));
    (0..2).for_each(demote);
    assert_eq!(resumed(2, &directory), Ok(1));
    assert_eq!(listing(&directory, 0), "1.checkpoint lock");
}

/// This file must never be written again. Every release has to open it as it is.
#[test]
fn a_file_of_version_1_opens_and_one_of_a_later_version_is_not_passed_over() {
    let directory = filled(1, 1);
    let mut sample = include_bytes!("version-1.checkpoint").to_vec();
    fs::write(file(&directory, 0, 2), &sample).unwrap();
    run(1, |endpoint| {
        assert_eq!(open(endpoint, directory.path())?.1, state_at(2));
        assert_eq!(endpoint.recv_vec::<u8>(0, 9)?.1, b"kept");
        Ok(())
    });
    let end = 16 + usize::from(sample[12]);
    sample[8] = 200;
    let sum = crc32fast::hash(&sample[..end]);
    sample[end..][..4].copy_from_slice(&sum.to_le_bytes());
    fs::write(file(&directory, 0, 2), sample).unwrap();
    assert!(resumed(1, &directory).unwrap_err().contains("it has format 200"));
}

#[test]
fn pieces_of_work_in_one_program_resume_each_from_its_own() {
    let directory = tempfile::tempdir().unwrap();
    for is_again in [false, true] {
        run(2, |endpoint| {
            for piece in 1..=3 {
                let (mut checkpoints, state) = open(endpoint, directory.path())?;
                assert_eq!(state.step, if is_again && piece == 3 { 3 } else { 0 });
                checkpoints.checkpoint(&mut state_at(piece))?;
                if is_again || piece < 3 {
                    checkpoints.finish()?;
                }
            }
            Ok(())
        });
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn a_value_that_could_not_be_read_back_is_refused_as_it_is_saved() {
    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(untagged)]
    enum Loose {
        Number(u8),
    }
    let directory = tempfile::tempdir().unwrap();
    run(1, |endpoint| {
        let (registry, mut state) =
            (Registry::<Loose>::new().value("it", |it| it), Loose::Number(1));
        let settings = settings(directory.path(), Resume::Never);
        let mut checkpoints = registry.open_with(endpoint, &settings, &mut state)?;
        assert!(matches!(cause(checkpoints.checkpoint(&mut state)).1, Cause::BadPart { .. }));
        Ok(())
    });
}
