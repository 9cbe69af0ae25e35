//! What a rank tells the conductor, over a socket that owes nothing to the library.

use crate::{Job, Part, Sabotage, site};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::net::UnixDatagram;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use unisono::{Endpoint, Error, Result};

const REPORT_PERIOD: Duration = Duration::from_millis(100);

/// It travels with its sender's process id.
#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// It is about to join its job.
    Hello {
        job: Job,
        rank: u32,
        host: u32,
    },
    /// It has done these things since its last report, and has so many bytes on its heap.
    Progress {
        heap: u64,
        tally: BTreeMap<String, u64>,
    },
    /// It has had an error that only harm to one of these processes excuses.
    Blame(Vec<u32>, String),
    /// Every member of the named crew knows that this rank's holder has gone.
    Vacant(u32),
    /// It has had an error that only its own exile excuses, and ends.
    GaveUp(String),
    /// A check has failed, or the library has panicked.
    Wrong(String),
    Done,
}

struct Witness {
    part: Part,
    socket: UnixDatagram,
    has_sabotaged: AtomicBool,
    tally: Mutex<BTreeMap<String, u64>>,
    /// When it last reported, and the processor time used until then.
    last_report: Mutex<(Instant, Duration)>,
}

static WITNESS: OnceLock<Witness> = OnceLock::new();

fn witness() -> &'static Witness {
    WITNESS.get().expect("`attend` comes first")
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("it is not negative")
}

/// Joins the job, runs `body`, and tells how that went.
pub fn attend(part: Part, body: fn(Endpoint, Part) -> Result<()>) -> ExitCode {
    let socket = UnixDatagram::unbound().expect("a descriptor is free");
    let last_report = Mutex::new((Instant::now(), processor_time()));
    let (has_sabotaged, tally) = Default::default();
    WITNESS.get_or_init(|| Witness { part, socket, has_sabotaged, tally, last_report });
    std::panic::set_hook(Box::new(|panic| {
        tell(Note::Wrong(format!("{panic}\n{}", std::backtrace::Backtrace::capture())));
        std::process::abort();
    }));
    let rank = std::env::var("UNISONO_RANK").ok().and_then(|it| it.parse().ok());
    tell(Note::Hello { job: part.job, rank: rank.expect("it has a rank"), host: site::own_host() });
    let endpoint = loop {
        match unisono::init() {
            // Its daemon is away, or has yet to hear that the rank's last holder is.
            Err(Error::Join(_)) if matches!(part.job, Job::Named | Job::Service) => {
                std::thread::sleep(Duration::from_millis(50));
            }
            joined => break joined,
        }
    };
    match endpoint.and_then(|endpoint| body(endpoint, part)) {
        Ok(()) => tell(Note::Done),
        Err(error) => give_up(&error),
    }
    ExitCode::SUCCESS
}

/// Ends the process as a crash would, for peers to notice even in a receive from any rank.
pub fn give_up(error: &Error) -> ! {
    tell(Note::GaveUp(error.to_string()));
    // SAFETY: it takes a number.
    unsafe { libc::_exit(1) }
}

pub fn tell(note: Note) {
    let text = serde_json::to_vec(&(std::process::id(), note)).expect("notes are plain");
    witness().socket.send_to(&text, site::notes_path()).expect("the conductor listens");
}

pub fn count(what: &str, amount: u64) {
    let mut tally = witness().tally.lock().expect("a panic aborts");
    *tally.entry(what.into()).or_default() += amount;
}

/// Counts a piece of work as progress, and then rests as long as its share of a core demands.
pub fn progress(what: &str) {
    count(what, 1);
    let Witness { part, tally, last_report, .. } = witness();
    let mut last_report = last_report.lock().expect("a panic aborts");
    let (since, used) = *last_report;
    let due = (processor_time() - used).div_f64(part.share);
    if since.elapsed().max(due) < REPORT_PERIOD {
        return;
    }
    let tally = std::mem::take(&mut *tally.lock().expect("a panic aborts"));
    tell(Note::Progress { heap: crate::heap::bytes(), tally });
    if part.sabotage == Some(Sabotage::Leak) {
        let sockets = [(); 20].map(|()| UnixDatagram::unbound());
        std::mem::forget(std::hint::black_box((vec![1u8; 4 << 20], sockets)));
    }
    std::thread::sleep(due.saturating_sub(since.elapsed()));
    *last_report = (Instant::now(), processor_time());
}

/// True the first time that it is asked, if the run has this `sabotage`.
pub fn commits_once(sabotage: Sabotage) -> bool {
    witness().part.sabotage == Some(sabotage) && !witness().has_sabotaged.swap(true, Relaxed)
}
