//! Unisono's own `libmpi_abi` as a contender, and the work that only an MPI can do.

use super::contenders::{Contender, Stage, YIELDING, launched, output_of, text};
use crate::task::Work;
use anyhow::{Context, Result};
use std::path::Path;
use std::process::Command;

pub const UNISONO_MPI: &str = "Unisono MPI";
const PYTHON_SOURCE: &str = include_str!("mpi.py");
const HEADERS: [(&str, &str); 3] = [
    ("mpi.h", include_str!("../../../userlib/mpi/include/mpi.h")),
    ("mpi_constants.h", include_str!("../../../userlib/mpi/include/mpi_constants.h")),
    ("mpi_functions.h", include_str!("../../../userlib/mpi/include/mpi_functions.h")),
];

/// The C program on the library that was built or installed with this command.
pub fn unisono_mpi(stage: &Stage, peers: &Path) -> Result<Vec<Contender>> {
    let bench = std::env::current_exe()?;
    let mut places = ["", "../lib"].into_iter().map(|place| bench.with_file_name(place));
    let lib = places.find(|place| place.join("libmpi_abi.so").is_file());
    let lib = lib.context("libmpi_abi.so is missing: build the whole workspace")?;
    let scratch = stage.scratch.path();
    for (name, source) in HEADERS {
        std::fs::write(scratch.join(name), source)?;
    }
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-pthread", "-I.", "mpi.c", "-o", "on-unisono", "-lmpi_abi"]);
    output_of(compile.arg("-L").arg(&lib).current_dir(scratch))?;
    let path = format!("-x LD_LIBRARY_PATH={}", text(&lib));
    let [first, second] = stage.cpus.map(|cpu| cpu.to_string());
    let mut contender = launched(stage, UNISONO_MPI, &scratch.join("on-unisono"), &path, &first)?;
    contender.words.push(second);
    with_jobs_apart(contender, stage, &peers.join("mpi4py/abi"), &lib)
}

/// `contender`, which runs the C program, and a like one for each kind of work that needs a job of its own.
pub fn with_jobs_apart(
    contender: Contender,
    stage: &Stage,
    mpi4py: &Path,
    lib: &Path,
) -> Result<Vec<Contender>> {
    let doing = |does| Contender { does, ..contender.clone() };
    let mut threads = doing(|work| work == Work::Threads);
    threads.environment.extend(YIELDING.map(|(name, value)| (name, value.into())));
    let mut all = vec![
        doing(|work| {
            !matches!(work, Work::Handover | Work::Locked | Work::Threads | Work::Python)
                && !work.is_one_sided()
        }),
        doing(Work::is_one_sided),
        doing(|work| work == Work::Locked),
        threads,
    ];
    // The wheel needs the library under its usual name, which Debian's MPICH lacks.
    if mpi4py.is_dir() && ["libmpi.so", "libmpi_abi.so"].iter().any(|it| lib.join(it).exists()) {
        let script = stage.scratch.path().join("ping.py");
        std::fs::write(&script, PYTHON_SOURCE)?;
        let family = if contender.name.starts_with("Open MPI") { "openmpi" } else { "mpich" };
        let mut python = doing(|work| work == Work::Python);
        // The command ends with the program and two CPUs.
        let program = python.words.len() - 3;
        let command = [
            "env".into(),
            format!("PYTHONPATH={}", text(mpi4py)),
            format!("LD_LIBRARY_PATH={}", text(lib)),
            format!("MPI4PY_MPIABI={family}"),
            "python3".into(),
            text(script),
        ];
        python.words.splice(program..=program, command);
        all.push(python);
    }
    Ok(all)
}
