//! The installed library, as C programs and their builders meet it.

mod programs;
mod tools;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

const JOB_SECONDS: &str = "170";

/// A path from this crate's directory.
fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path in a directory that is kept between runs.
fn scratch(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi");
    std::fs::create_dir_all(&directory).unwrap();
    directory.join(name)
}

/// Where `scripts/install` has put this build.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    // `cargo test` builds no C library, and the launcher only for the whole workspace.
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--locked", "-p", "unisono-mpi"]);
    if !built.join("unisono").exists() {
        build.args(["-p", "unisono-daemon"]);
    }
    text_of(build.args(built.ends_with("release").then_some("--release")));
    let prefix = scratch("prefix");
    text_of(Command::new(source("../../scripts/install")).args([&prefix, &built]));
    prefix
});

/// `program`, with a time limit and an environment that leads to no other library or daemon.
fn limited(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", JOB_SECONDS]).arg(program.as_ref()).stdin(Stdio::null());
    command.env("UNISONO_DAEMON", "off").env_remove("LD_LIBRARY_PATH");
    command
}

/// An installed command.
fn tool(name: &str) -> Command {
    limited(PREFIX.join("bin").join(name))
}

fn mpiexec(flags: &str) -> Command {
    let mut command = tool("mpiexec");
    command.args(flags.split_whitespace());
    command
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// The output of a command that must succeed.
fn text_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}{}", lossy(&stdout), lossy(&stderr));
    lossy(&stdout)
}

/// The same in sorted lines, as ranks print in any order.
fn lines_of(command: &mut Command) -> Vec<String> {
    let mut lines: Vec<_> = text_of(command).lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Builds `tests/programs/NAME.c`, for this test alone.
fn build_with(mut compiler: Command, name: &str) -> PathBuf {
    let program =
        scratch(&format!("{name}-{}", std::thread::current().name().unwrap().replace(':', "_")));
    compiler.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]);
    text_of(
        compiler
            .arg(source(&format!("tests/programs/{name}.c")))
            .arg("-o")
            .arg(&program)
            .arg("-lm"),
    );
    program
}

fn build(name: &str) -> PathBuf {
    build_with(tool("mpicc"), name)
}

/// What `hello.c` prints on Unisono with two ranks.
const TWO_GREETINGS: [&str; 2] =
    ["Unisono: 0 of 2 heard 1 in program 0 []", "Unisono: 1 of 2 heard 0 in program 0 []"];
