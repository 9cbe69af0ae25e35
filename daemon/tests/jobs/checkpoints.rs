//! Jobs that are killed, and resume from their checkpoints.

use crate::hosts::{among_hosts, shell, this_test};
use crate::*;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;
use unisono::checkpoint::{Cause, Registry};
use unisono::{Any, Error};

const STEPS: u64 = 140;
/// A message is received this many steps after it is sent, so some are in flight at any time.
const DELAY: u64 = 3;

struct Work {
    step: u64,
    digest: u64,
    cells: Vec<u64>,
    /// The rank dies in mid-write once there is a partial file here.
    fatal_shelf: Option<String>,
}

/// A computation whose answer depends on every message, and on their order.
fn compute(endpoint: &mut Endpoint) -> Result<()> {
    let (rank, size) = (endpoint.rank().0, endpoint.size());
    println!("pid {}", std::process::id());
    let mut work =
        Work { step: 0, digest: rank.into(), cells: vec![1; 1 << 16], fatal_shelf: None };
    let mut checkpoints = Registry::<Work>::new()
        .value("step", |work| &mut work.step)
        .value("digest", |work| &mut work.digest)
        .vec("cells", |work| {
            if work.fatal_shelf.as_ref().is_some_and(|it| has_partial_file(it.as_ref())) {
                // SAFETY: it takes a number.
                unsafe { libc::raise(libc::SIGKILL) };
            }
            &mut work.cells
        })
        .open(endpoint, &mut work)?;
    work.fatal_shelf = std::env::var("TEST_DIES_WRITING").ok();
    // The test holds the job up through its input, so that it cannot end before it is killed.
    let hold = || drop(std::io::stdin().read_line(&mut String::new()));
    let limit = std::env::var("TEST_HOLDS_AT").ok().map(|step| step.parse().unwrap());
    endpoint.world().barrier()?;
    if rank == 0 {
        println!("opened");
    }
    hold();
    while work.step < STEPS + DELAY {
        if Some(work.step) == limit {
            hold();
        }
        if work.step < STEPS {
            let len = [8, 5000, 70_000, 400_000][(work.digest % 4) as usize];
            // A dropped send goes on.
            drop(endpoint.isend((rank + 1) % size, work.step, payload(work.digest, len))?);
        }
        let mut hasher = DefaultHasher::new();
        if work.step >= DELAY {
            let (status, bytes) = endpoint.recv_vec::<u8>((rank + size - 1) % size, Any)?;
            assert_eq!(status.tag.0, work.step - DELAY);
            bytes.hash(&mut hasher);
        }
        let at = work.digest as usize % work.cells.len();
        (work.digest, work.cells[at]).hash(&mut hasher);
        work.digest = hasher.finish();
        work.cells[at] ^= work.digest;
        work.step += 1;
        match work.step.is_multiple_of(2).then(|| checkpoints.checkpoint(&mut work)) {
            Some(Ok(_)) if rank == 0 => println!("checkpoint saved"),
            Some(Err(Error::Checkpoint(fault))) => {
                assert!(matches!(fault.cause, Cause::Storage { errno: Some(libc::ENOSPC), .. }));
                println!("checkpoint failed: {fault}");
            }
            other => drop(other.transpose()?),
        }
    }
    let mut answers = vec![0; size as usize];
    let sum = work.cells.iter().fold(work.digest, |sum, cell| sum.wrapping_add(*cell));
    endpoint.world().allgather(&[sum], &mut answers)?;
    if rank == 0 {
        println!("answer {answers:?}");
    }
    checkpoints.finish()
}

fn has_partial_file(shelf: &Path) -> bool {
    let mut entries = std::fs::read_dir(shelf).into_iter().flatten().flatten();
    entries.any(|it| it.file_name().as_encoded_bytes().ends_with(b".partial"))
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Starting,
    Running,
    DiskFull,
    Writing,
}

#[test]
fn a_job_killed_at_any_moment_or_with_its_disk_full_resumes_to_the_same_answer() {
    as_rank(compute);
    let Some(rsh) = among_hosts("2") else { return };
    // Each host has a small disk, and sees only its own.
    shell("for h in h1 h2; do mkdir /run/$h; mount -t tmpfs -o size=16m disk /run/$h; done");
    let start = |flags: &str| {
        let flags = format!("-q -n 3 --driver udp {} {flags}", network::across(&rsh, 2));
        let mut command = script(&flags, "cd /run/$(uname -n) && exec \"$0\" \"$@\"");
        Job::start(command.args(this_test()).stdin(Stdio::piped()))
    };
    let release = |job: &mut Job| writeln!(job.launcher.stdin.as_ref().unwrap()).unwrap();
    let mut unbroken = start("");
    release(&mut unbroken);
    let answer = unbroken.next_line("answer");
    unbroken.succeed();

    let mut rng = fastrand::Rng::with_seed(7);
    let shelf = "/run/h2/unisono-checkpoints/rank-2";
    for round in 0..12 {
        let moment =
            [Moment::Running, Moment::Starting, Moment::DiskFull, Moment::Writing][round % 4];
        let mut flags = format!("--restart --max-restarts 0 -x TEST_HOLDS_AT={}", 10 * round + 9);
        if moment == Moment::Writing {
            flags += &format!(" -x TEST_DIES_WRITING={shelf}");
        }
        let mut job = start(&flags);
        let ranks = [(); 3].map(|()| job.next_pid());
        match moment {
            Moment::Starting | Moment::Writing => release(&mut job),
            Moment::Running => {
                release(&mut job);
                (0..rng.u32(1..4)).for_each(|_| drop(job.next_line("checkpoint saved")));
            }
            Moment::DiskFull => {
                job.next_line("opened");
                shell("cat /dev/zero > /run/h2/filler || true");
                release(&mut job);
                assert!(job.next_line("checkpoint failed").contains("No space left"));
            }
        }
        if moment != Moment::Writing {
            std::thread::sleep(Duration::from_micros(rng.u64(..6000)));
            // One rank, or the whole job.
            let victims = if rng.bool() { &ranks[rng.usize(..3)..][..1] } else { &ranks[..] };
            victims.iter().for_each(|&pid| _ = rustix::process::kill_process(pid, Signal::KILL));
            if victims.len() > 1 {
                job.signal(Signal::KILL);
            }
        }
        let Ended { status, err, .. } = job.end();
        assert!(
            status != Some(0) && !err.contains("panicked") && !err.contains("passing over"),
            "{err}"
        );
        assert!(moment != Moment::Writing || has_partial_file(shelf.as_ref()));
        shell("rm -f /run/h2/filler");
    }

    start("").end().expect(1, "resume it with --restart");
    let mut last = start("--restart -x TEST_HOLDS_AT=135");
    let victim = last.next_pid();
    release(&mut last);
    last.next_line("checkpoint saved");
    send(victim, Signal::KILL);
    assert_eq!(last.next_line("answer"), answer);
    let err = last.end().expect(0, "restarting the job (1 of at most 3)").err;
    assert_eq!(err.matches("resuming from checkpoint").count(), 2, "{err}");
}

#[test]
fn a_job_is_launched_again_only_after_a_mishap_and_only_so_often() {
    let text = "echo launched $UNISONO_RESUME; cat; exit 7";
    let ended = Job::start(&mut script("-n 1 --restart --max-restarts 2", text)).end();
    assert_eq!(ended.expect(7, "giving up after 2 restarts").out, "launched on\n".repeat(3));

    let ended = Job::start(launcher("-n 1 --restart").arg("/no/such/program")).end();
    assert!(!ended.expect(127, "did not start").err.contains("restarting"));

    let mut job = Job::start(&mut script("-n 2 --restart", "echo up; exec sleep 60"));
    job.next_line("up");
    job.signal(Signal::TERM);
    assert!(!job.end().expect(143, "").err.contains("restarting"));
}
