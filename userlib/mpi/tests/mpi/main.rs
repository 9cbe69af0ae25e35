//! The installed library, as C programs and their builders meet it.

mod clusters;
mod examples;
mod mpi4py;
mod mpich;
mod programs;
mod tools;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{LazyLock, OnceLock};

/// Whether every job runs all of mpi4py's tests, which takes many minutes.
fn is_thorough() -> bool {
    std::env::var_os("UNISONO_TEST_THOROUGH").is_some()
}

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

/// The directory of this build, with the library, the launcher and the examples in it.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let is_release = built.ends_with("release");
    if is_release || std::env::var_os("UNISONO_TEST_IS_BUILT").is_none() {
        build_what_tests_run(is_release);
    }
    built
});

/// Where `scripts/install` has put this build.
static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = scratch("prefix");
    text_of(Command::new(source("../../scripts/install")).args([&prefix, &*BUILT]));
    prefix
});

/// `scripts/test` builds them beforehand, and a bare `cargo test` does not.
fn build_what_tests_run(is_release: bool) {
    let mut build = Command::new(env!("CARGO"));
    // Build scripts watch these, so the copies that this test was given would make them run again.
    for (name, _) in std::env::vars().filter(|(name, _)| {
        name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR"
    }) {
        build.env_remove(name);
    }
    build.args(["build", "--locked", "--workspace", "--lib", "--bins", "--examples"]);
    text_of(build.args(is_release.then_some("--release")));
}

/// `program`, with a time limit and an environment that leads to no other library or daemon.
fn limited(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", if is_thorough() { "1800" } else { "300" }])
        .arg(program.as_ref())
        .stdin(Stdio::null());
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

/// `mpiexec` for the xdp driver, with a test host for each rank.
fn over_xdp(ranks: usize) -> Option<Command> {
    let hosts: Vec<_> = (1..=ranks).map(|host| format!("h{host}")).collect();
    let launch =
        format!(r#"exec "$0" -n {ranks} -host {} --rsh "$UNISONO_TEST_RSH" "$@""#, hosts.join(","));
    let mut command = limited(source("../../scripts/with-hosts"));
    command.args([&ranks.to_string(), "sh", "-c", &launch]).arg(PREFIX.join("bin/mpiexec"));
    command.args(["--driver", "xdp"]);
    is_able("root", rustix::process::geteuid().is_root()).then_some(command)
}

/// Whether a test has what it `needs`. If not, it is skipped, which CI does not allow.
fn is_able(needs: &str, has_it: bool) -> bool {
    assert!(has_it || std::env::var_os("CI").is_none(), "CI must provide {needs}");
    if !has_it {
        // Past the test harness, which would swallow it.
        let _ = rustix::io::write(
            std::io::stderr(),
            format!("skipped a test: it needs {needs}\n").as_bytes(),
        );
    }
    has_it
}

/// Where MPICH and mpi4py are.
fn references() -> Option<PathBuf> {
    Some(scratch("references"))
        .filter(|it| is_able("scripts/mpi-references", it.join("mpi4py").exists()))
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

/// Builds a C program, for this test alone.
fn compile(mut compiler: Command, source: &Path) -> PathBuf {
    let test = std::thread::current().name().unwrap().replace(':', "_");
    let program = scratch(&format!("{}-{test}", source.file_stem().unwrap().display()));
    compiler.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]);
    text_of(compiler.arg(source).arg("-o").arg(&program).arg("-lm"));
    program
}

/// Builds `tests/programs/NAME.c`.
fn build_with(compiler: Command, name: &str) -> PathBuf {
    compile(compiler, &source(&format!("tests/programs/{name}.c")))
}

fn build(name: &str) -> PathBuf {
    build_with(tool("mpicc"), name)
}

/// What `hello.c` prints on Unisono with two ranks.
const TWO_GREETINGS: [&str; 2] =
    ["Unisono: 0 of 2 heard 1 in program 0 []", "Unisono: 1 of 2 heard 0 in program 0 []"];
