//! The examples that exist in both Rust and C.

use crate::*;

/// The example in Rust, and in C.
fn twins(name: &str) -> [PathBuf; 2] {
    let in_c = compile(tool("mpicc"), &source(&format!("examples/{name}.c")));
    [BUILT.join("examples").join(name), in_c]
}

fn job(ranks: u64, program: &Path, arguments: &str) -> Command {
    let mut job = mpiexec(&format!("-n {ranks}"));
    job.arg(program).args(arguments.split_whitespace());
    job
}

#[test]
fn the_solver_has_the_serial_answer_on_any_grid_of_ranks() {
    const EDGE: usize = 23;
    let (mut plate, mut residual) = ([[0.0f64; EDGE + 2]; EDGE + 2], 0.0);
    plate[0].fill(1.0);
    // Enough steps for every cell to have had its say in every other.
    for _ in 0..100 {
        let old = plate;
        residual = 0.0;
        for (y, x) in (1..=EDGE).flat_map(|y| (1..=EDGE).map(move |x| (y, x))) {
            plate[y][x] = ((old[y - 1][x] + old[y + 1][x]) + (old[y][x - 1] + old[y][x + 1])) / 4.0;
            residual = (plate[y][x] - old[y][x]).abs().max(residual);
        }
    }
    for program in twins("halo") {
        for ranks in [1, 2, 5, 6, 9] {
            let line = text_of(&mut job(ranks, &program, &format!("{EDGE} 100")));
            assert_eq!(line, format!("100 steps, residual {residual:.15}\n"), "{ranks} ranks");
        }
    }
}

#[test]
fn the_service_answers_every_request() {
    for program in twins("service") {
        for (clients, total) in [(0, 0), (1, 624_250), (4, 2_506_000)] {
            let expected =
                format!("{} requests from {clients} clients, total {total}\n", clients * 1500);
            assert_eq!(text_of(&mut job(clients + 1, &program, "1500")), expected);
        }
    }
}

#[test]
fn the_examples_refuse_bad_arguments() {
    for (name, cases) in [
        ("halo", [("8 many", "usage"), ("1 10", "edge")]),
        ("service", [("0", "usage"), ("", "usage")]),
    ] {
        for program in twins(name) {
            for (arguments, complaint) in cases {
                let output = job(2, &program, arguments).output().unwrap();
                assert!(
                    !output.status.success() && lossy(&output.stderr).contains(complaint),
                    "{output:?}"
                );
            }
        }
    }
}
