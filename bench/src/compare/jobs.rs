//! Running one contender's jobs, and reading their samples.

use super::contenders::{Contender, ICEORYX2, YIELDING, text};
use crate::summary::Entry;
use crate::task::{Interface, Sample, Task, Work};
use anyhow::{Context, Result, bail, ensure};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const RUN_TIMEOUT_S: &str = "300";
/// Runs a peer's rank on the first or the second CPU given, as the C program does by itself.
const PIN: &str = r#"cpu=$1; [ $((${OMPI_COMM_WORLD_RANK:-$PMI_RANK} % 2)) = 0 ] || cpu=$2
shift 2; exec taskset -c "$cpu" "$@""#;

/// What the launcher starts for `tasks`, which are one example or no examples.
fn program(contender: &Contender, tasks: &[&Task]) -> Result<Vec<String>> {
    let Task { case, count } = tasks[0];
    let Some(folder) = contender.examples.as_ref().filter(|_| case.work.is_example()) else {
        let tasks = tasks.iter().map(ToString::to_string);
        return Ok(contender.program.iter().cloned().chain(tasks).collect());
    };
    let mut words = Vec::new();
    if !contender.is_ours() {
        std::fs::write(folder.join("pin"), PIN)?;
        words.extend(["sh".into(), text(folder.join("pin"))]);
        words.extend_from_slice(&contender.program[1..]);
    }
    words.push(text(folder.join(case.work.to_string())));
    words.extend((case.work == Work::Halo).then(|| case.size.to_string()));
    words.push(count.to_string());
    Ok(words)
}

/// Packets through the test host's interface so far.
fn packets_on_link() -> Result<usize> {
    Ok(std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_packets")?.trim().parse()?)
}

/// What `unisono-bench samples` and the C program print, a line each.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub sample: Sample,
    #[serde(default)]
    pub driver: Option<String>,
}

/// Runs a contender's job, and returns what it printed.
fn launch(contender: &Contender, tasks: &[&Task]) -> Result<Vec<u8>> {
    let output = Command::new("timeout")
        .args(["--foreground", "--kill-after=5", RUN_TIMEOUT_S])
        .args(&contender.launcher)
        .args(program(contender, tasks)?)
        .envs(contender.environment.clone())
        .envs(YIELDING.into_iter().filter(|_| tasks[0].case.work == Work::Threads))
        .stdin(Stdio::null())
        .output()
        .context("running `timeout`")?;
    ensure!(
        output.status.success(),
        "{}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

/// Work with the same number shares a job. The rest needs another thread level or other settings.
fn job_of(work: Work) -> u8 {
    match work {
        work if work.is_groups() => 1,
        work if work.is_one_sided() => 2,
        Work::Locked => 3,
        Work::Threads => 4,
        _ => 0,
    }
}

/// Takes a sample of each of the `tasks` that `contender` can do.
pub fn run(contender: &Contender, tasks: &[Task], is_networked: bool) -> Result<Vec<Entry>> {
    let does = |work| match contender.name.as_str() {
        ICEORYX2 => work == Work::Handover,
        _ if Work::is_example(work) => contender.examples.is_some(),
        _ => contender.interface.does(work),
    };
    let tasks = tasks.iter().filter(|task| does(task.case.work));
    let (wholes, mut tasks): (Vec<_>, Vec<_>) =
        tasks.partition(|task| task.case.work == Work::Startup || task.case.work.is_example());
    let time_whole = |task: &Task| {
        // The queue of the job before stays busy for a while.
        std::thread::sleep(Duration::from_millis(100));
        let start = Instant::now();
        launch(contender, &[task])?;
        let times_ns = vec![start.elapsed().as_nanos() as f32];
        let sample = Sample { case: task.case, is_floor: false, line_ns: [0.0; 2], times_ns };
        Ok(Entry { library: contender.name.clone(), driver: None, sample })
    };
    let mut entries = wholes.into_iter().map(time_whole).collect::<Result<Vec<_>>>()?;
    tasks.sort_by_key(|task| job_of(task.case.work));
    for job in tasks.chunk_by(|a, b| job_of(a.case.work) == job_of(b.case.work)) {
        entries.extend(take_samples(contender, job, is_networked)?);
    }
    Ok(entries)
}

fn take_samples(contender: &Contender, tasks: &[&Task], is_networked: bool) -> Result<Vec<Entry>> {
    let packets_before = is_networked.then(packets_on_link).transpose()?;
    let printed = launch(contender, tasks)?;
    if let Some(before) = packets_before {
        let round_trips: usize = tasks
            .iter()
            .filter(|task| {
                task.case.work.is_round_trip()
                    || matches!(
                        task.case.work,
                        Work::Barrier | Work::Allreduce | Work::Put | Work::Get
                    )
            })
            .map(|task| task.count)
            .sum();
        let bytes: usize = tasks
            .iter()
            .filter(|task| {
                !matches!(task.case.work, Work::Beside | Work::Get)
                    && task.case.work.counts().is_none()
                    && !task.case.work.is_groups()
            })
            .map(|task| task.count * task.case.size)
            .sum();
        // With segmentation offload one counted packet holds up to 64 KiB.
        let (packets, least) = (packets_on_link()? - before, round_trips.max(bytes >> 16));
        // Python makes a quarter of the short round trips.
        let least = if contender.interface == Interface::Mpi4py { least / 4 } else { least };
        if packets < least {
            bail!("it sent {packets} packets where {least} were due, so it did not use the link");
        }
    }
    let lines = printed.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"{"));
    let entry = |line| {
        serde_json::from_slice(line).map(|Line { sample, driver }| Entry {
            library: contender.name.clone(),
            driver,
            sample,
        })
    };
    lines.map(entry).collect::<Result<_, _>>().context("reading its samples")
}
