//! Unisono's own `libmpi_abi` as a contender, and any MPI through mpi4py.

use super::contenders::{Contender, MPI4PY, Stage, UNISONO, compile, launched, output_of, text};
use crate::task::Interface;
use anyhow::{Context, Result};
use std::path::Path;
use std::process::Command;

const PYTHON_SOURCE: &str = include_str!("mpi.py");
const HEADERS: [(&str, &str); 3] = [
    ("mpi.h", include_str!("../../../userlib/mpi/include/mpi.h")),
    ("mpi_constants.h", include_str!("../../../userlib/mpi/include/mpi_constants.h")),
    ("mpi_functions.h", include_str!("../../../userlib/mpi/include/mpi_functions.h")),
];

/// The C program on the library that was built or installed with this command.
pub fn on_unisono(stage: &Stage, peers: &Path) -> Result<Vec<Contender>> {
    let bench = std::env::current_exe()?;
    let mut places = ["", "../lib"].into_iter().map(|place| bench.with_file_name(place));
    let lib = places.find(|place| place.join("libmpi_abi.so").is_file());
    let lib = lib.context("libmpi_abi.so is missing: build the whole workspace")?;
    let scratch = stage.scratch.path();
    for (name, source) in HEADERS {
        std::fs::write(scratch.join(name), source)?;
    }
    let flags = ["-I..".into(), format!("-L{}", text(&lib)), "-lmpi_abi".into()];
    let programs = compile(stage, "unisono", Path::new("cc"), &flags)?;
    let mut c = launched(stage, UNISONO, Interface::Mpi, &programs.join("mpi"), &stage.cpu_list())?;
    c.launcher.extend(["-x".into(), format!("LD_LIBRARY_PATH={}", text(&lib))]);
    let python = through_python(&c, stage, &peers.join("mpi4py/abi"), &lib)?;
    (c.name, c.examples) = (c.name + " MPI", Some(programs));
    Ok([c].into_iter().chain(python).collect())
}

/// The Python program on the MPI that `c` runs the C program on, if it has an mpi4py.
pub fn through_python(
    c: &Contender,
    stage: &Stage,
    mpi4py: &Path,
    lib: &Path,
) -> Result<Option<Contender>> {
    // The wheel needs the library under its usual name, which Debian's MPICH lacks.
    if !mpi4py.is_dir() || !["libmpi.so", "libmpi_abi.so"].iter().any(|it| lib.join(it).exists()) {
        return Ok(None);
    }
    let script = stage.scratch.path().join("work.py");
    if !script.exists() {
        std::fs::write(&script, PYTHON_SOURCE)?;
        let flags = ["-O2", "-shared", "-fPIC", "line.c", "-o", "line.so"];
        output_of(Command::new("cc").args(flags).current_dir(stage.scratch.path()))?;
    }
    let family = if c.name.starts_with("Open MPI") { "openmpi" } else { "mpich" };
    let mut program = vec![
        "env".into(),
        format!("PYTHONPATH={}", text(mpi4py)),
        format!("LD_LIBRARY_PATH={}", text(lib)),
        format!("MPI4PY_MPIABI={family}"),
        // The C program asks for no more, and a library may be quicker for it.
        "MPI4PY_RC_THREAD_LEVEL=single".into(),
        "python3".into(),
        text(script),
    ];
    program.extend_from_slice(&c.program[1..]);
    let name = format!("{} {MPI4PY}", c.name);
    Ok(Some(Contender { name, interface: Interface::Mpi4py, program, examples: None, ..c.clone() }))
}
