//! The part that runs as ranks 0 and 1, and takes the samples.

mod awaited;
mod bare_link;
mod bare_shm;
mod bare_tcp;
mod groups;
#[cfg(feature = "iceoryx2")]
mod iceoryx;
mod library;
mod queues;
mod segments;
mod work;

use crate::task::{Case, Interface, Sample, Task, Work};
use anyhow::Result;
use bare_shm::Board;
use std::time::Duration;
use unisono::{Driver, Endpoint, Rank};
use unisono_drivers::net::STREAM_FROM;

/// Time for the second rank to be waiting before the first message is sent.
const SETTLE: Duration = Duration::from_millis(20);

struct Recorder {
    board: Option<Board>,
    samples: Vec<Sample>,
}

impl Recorder {
    fn new(mut board: Option<Board>) -> Self {
        // The first pass over the board pays for its pages.
        board.as_mut().map(Board::line_ns);
        Self { board, samples: Vec::new() }
    }

    /// Takes a sample between two measurements of the cache line.
    fn record(
        &mut self,
        case: Case,
        is_floor: bool,
        take: impl FnOnce(Option<&mut Board>) -> Result<Option<Vec<f32>>>,
    ) -> Result<()> {
        let line_ns = |board: &mut Option<Board>| board.as_mut().map_or(0.0, Board::line_ns);
        let before = line_ns(&mut self.board);
        let times_ns = take(self.board.as_mut())?;
        let line_ns = [before, line_ns(&mut self.board)];
        self.samples.extend(times_ns.map(|times_ns| Sample { case, is_floor, line_ns, times_ns }));
        Ok(())
    }
}

/// The bare work that `task` is measured against.
fn floor_of(task: Task) -> Option<Task> {
    match task.case.work {
        Work::Latency | Work::Paced | Work::Stream | Work::Window => Some(task),
        Work::Handover => Some(Task { case: Case { size: 0, ..task.case }, ..task }),
        _ => None,
    }
}

/// Takes a sample of each task, and if it `has_floor` of that, and tells `on_progress` how many are done. A
/// [`Work::First`] counts only at the head of the list.
pub fn measure(
    mut endpoint: Endpoint,
    interface: Interface,
    has_floor: bool,
    tasks: &[Task],
    mut on_progress: impl FnMut(usize),
) -> Result<Vec<Sample>> {
    if tasks.iter().all(|task| task.case.work == Work::Startup) {
        return meet(&endpoint).map(|()| Vec::new());
    }
    if tasks.iter().any(|task| task.case.work.is_groups()) {
        return groups::measure(&endpoint, interface, tasks, on_progress);
    }
    let driver = endpoint.driver(Rank(1 - endpoint.rank().0))?;
    let is_networked = driver != Driver::Shm;
    let is_direct = endpoint.lanes(1 - endpoint.rank().0)?.is_some_and(|it| it.gateways.is_empty());
    let floor_of = |task| floor_of(task).filter(|_| has_floor);
    let mut buffers = library::Buffers::for_tasks(tasks);
    let mut first = None;
    if let Some(&task) = tasks.first().filter(|task| task.case.work == Work::First) {
        if endpoint.rank() == Rank(0) {
            std::thread::sleep(SETTLE);
        }
        first = Some((task.case, buffers.time(&mut endpoint, interface, task)?));
    }
    let largest = tasks.iter().filter_map(|&task| floor_of(task)).map(|task| task.case.size).max();
    let board = Board::share(&endpoint, largest.filter(|_| !is_networked).unwrap_or(0))?;
    let mut recorder = Recorder::new(board);
    if let Some((case, times)) = first {
        recorder.record(case, false, |_| Ok(Some(times)))?;
    }
    for (done, &task) in tasks.iter().enumerate().filter(|(_, task)| task.case.work != Work::First)
    {
        on_progress(done);
        recorder.record(task.case, false, |_| {
            let times = buffers.time(&mut endpoint, interface, task)?;
            // A rank with nothing to do waits here, and not in the probe.
            meet(&endpoint).map(|()| Some(times))
        })?;
        if let Some(floor) = floor_of(task).filter(|_| !is_networked) {
            recorder.record(task.case, true, |board| {
                board.map(|board| work::time(board, floor)).transpose()
            })?;
        }
    }
    // RDMA's floor is perftest, which `scripts/verbs-speed` runs.
    if is_direct && driver != Driver::Verbs && largest.is_some() {
        let mut prepared = bare_link::Prepared::new(&endpoint)?;
        let connect = |stream| {
            bare_tcp::BareTcp::new(stream, endpoint.rank() == Rank(0), largest.unwrap_or(0))
        };
        let mut tcp = prepared.stream.take().map(connect).transpose()?;
        drop(endpoint);
        // A queue from the daemon is the endpoint's alone.
        let Ok(mut link) =
            prepared.open().inspect_err(|why| eprintln!("there is no floor: {why:#}"))
        else {
            return Ok(recorder.samples);
        };
        for (task, floor) in tasks.iter().filter_map(|&task| Some((task, floor_of(task)?))) {
            let mut is_lost = false;
            recorder.record(task.case, true, |_| {
                let times = match &mut tcp {
                    Some(tcp) if driver == Driver::Tcp || floor.case.size >= STREAM_FROM => {
                        work::time(tcp, floor)
                    }
                    _ => work::time(&mut link, floor),
                };
                Ok(times.inspect_err(|_| is_lost = true).ok())
            })?;
            if is_lost {
                // The link drops packets, so it has no bare figure.
                break;
            }
        }
    }
    Ok(recorder.samples)
}

fn meet(endpoint: &Endpoint) -> Result<()> {
    let other = 1 - endpoint.rank().0;
    endpoint.send::<u8>(other, 0, &[])?;
    Ok(endpoint.recv::<u8>(other, 0, &mut []).map(drop)?)
}

/// Takes a sample of each hand-over task through iceoryx2. The endpoint only brings the two
/// processes together.
#[cfg(feature = "iceoryx2")]
pub fn measure_iceoryx2(endpoint: &Endpoint, tasks: &[Task]) -> Result<Vec<Sample>> {
    let mut recorder = Recorder::new(Board::share(endpoint, 0)?);
    let mut pair =
        iceoryx::Ports::open(endpoint, tasks.iter().map(|task| task.case.size).max().unwrap_or(1))?;
    for &task in tasks {
        recorder.record(task.case, false, |_| work::time(&mut pair, task).map(Some))?;
    }
    Ok(recorder.samples)
}
