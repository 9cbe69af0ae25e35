//! The simulated tasks, and when they come.

use crate::Time;
use crate::progress::Progress;
use crate::task::{Setting, Subtask, Task};
use fastrand::Rng;
use std::time::Duration;

/// 55 subtasks of 5.5 s.
const MEAN_WORK_S: f64 = 302.5;
/// A deadline is this many critical paths.
pub const DEADLINE_PATHS: u32 = 3;

/// A graph of 10 to 100 subtasks of 1 to 10 s, in layers. For `n` subtasks there are between half
/// and twice `√n` layers, and each subtask depends on one to three of the layer before.
fn task(number: u32, has_backups: bool, rng: &mut Rng) -> Task {
    let count = rng.u32(10..=100);
    let layers = (f64::from(count).sqrt() * 2f64.powf(2.0 * rng.f64() - 1.0)).round() as u32;
    let mut sizes = vec![1; layers as usize];
    (layers..count).for_each(|_| sizes[rng.usize(..layers as usize)] += 1);
    let (mut subtasks, mut before) = (Vec::new(), 0..0);
    for size in sizes {
        for _ in 0..size {
            let dependencies = rng.usize(1..=3);
            subtasks.push(Subtask {
                name: subtasks.len().to_string(),
                command: vec!["work".into()],
                work: Duration::from_millis(rng.u64(1000..=10_000)),
                after: rng.choose_multiple(before.clone(), dependencies),
                ranks: None,
                timeout: None,
                backup: has_backups,
            });
        }
        before = before.end..before.end + size;
    }
    let (name, setting) = (number.to_string(), Setting::default());
    let mut task = Task { name, price: 0.0, deadline: None, setting, subtasks };
    task.price = task.work().as_secs_f64() * (1.0 + 9.0 * rng.f64());
    let graph = Progress::new(&task).expect("layers have no cycle");
    Task { deadline: Some(graph.critical_path() * DEADLINE_PATHS), ..task }
}

/// Tasks that arrive at random from `start` on, at a rate that offers each worker `load`.
pub fn tasks(scenario: &super::Scenario, start: Time, rng: &mut Rng) -> Vec<(Time, Task)> {
    let mean_gap_s = MEAN_WORK_S / (scenario.load * f64::from(scenario.workers));
    let mut next = start;
    let arrival = |number| {
        let at = next;
        next += Duration::from_secs_f64(-mean_gap_s * (1.0 - rng.f64()).ln());
        (at, task(number, scenario.slow > 0.0, rng))
    };
    (0..scenario.tasks).map(arrival).collect()
}
