//! Prints the table of simulated figures in docs/board.md.
//!
//! `cargo run --release -p unisono-board --example sweep [FIRST_SEED [SEEDS]]`

use unisono_board::sim::{Report, Scenario};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument =
        |place, default| std::env::args().nth(place).map_or(Ok(default), |it| it.parse());
    let (first, seeds): (u64, u64) = (argument(1, 1000)?, argument(2, 5)?);
    println!("| Workers | Tasks | Share | Worst | On time | Share | Worst | On time | Unsolved |");
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    let mut seed = first;
    for workers in [1, 10, 100, 1000, 10_000] {
        for tasks in [1, 10, 100, 1000] {
            print!("| {workers} | {tasks} ");
            let mut unsolved = 0;
            for fail in [0.0, 0.1] {
                let mut reports = Vec::new();
                for boards in [1, 10, 100].into_iter().flat_map(|it| (0..seeds).map(move |_| it)) {
                    let scenario = Scenario { fail, seed, ..Scenario::new(workers, boards, tasks) };
                    reports.push(scenario.run()?.report);
                    seed += 1;
                }
                let count = |figure: fn(&Report) -> u32| reports.iter().map(figure).sum::<u32>();
                let shares = || reports.iter().map(|report| report.useful_share * 100.0);
                let mean = shares().sum::<f64>() / reports.len() as f64;
                let worst = shares().fold(100.0, f64::min);
                let submitted = count(|it| it.submitted);
                let on_time = f64::from(count(|it| it.on_time)) * 100.0 / f64::from(submitted);
                print!("| {mean:.1} | {worst:.1} | {on_time:.1} ");
                unsolved += submitted - count(|it| it.solved);
            }
            println!("| {unsolved} |");
        }
    }
    Ok(())
}
