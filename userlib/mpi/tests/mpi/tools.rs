//! The compiler wrappers, the launcher, and the ways that build systems find them.

use crate::*;

#[test]
fn the_generated_files_are_current() {
    for (name, directory) in [("mpi_functions.h", "include"), ("mpi-functions.md", "../../docs")] {
        let (made, kept) = (Path::new(env!("OUT_DIR")).join(name), source(directory).join(name));
        let is_current = std::fs::read(&made).unwrap() == std::fs::read(&kept).unwrap();
        assert!(is_current, "the table has changed: cp {} {}", made.display(), kept.display());
    }
}

#[test]
fn a_lone_rank_needs_no_launcher() {
    let greeting = text_of(&mut limited(build("hello")));
    assert_eq!(greeting, "Unisono: 0 of 1 heard 0 in program -1 []\n");
}

#[test]
fn mpicxx_builds_cxx() {
    let mut compiler = tool("mpicxx");
    compiler.args(["-x", "c++", "-pedantic"]);
    assert_eq!(lines_of(mpiexec("-np 2").arg(build_with(compiler, "hello"))), TWO_GREETINGS);
}

#[test]
fn pkg_config_gives_the_flags() {
    let mut compiler = limited("sh");
    compiler.args([
        "-c",
        r#"cc "$@" $(pkg-config --cflags --libs mpi)"#,
        "sh",
        "-std=c89",
        "-pedantic",
    ]);
    compiler.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
    assert_eq!(lines_of(mpiexec("-n 2").arg(build_with(compiler, "hello"))), TWO_GREETINGS);
}

#[test]
fn cmake_finds_the_library_and_its_launcher() {
    let project = tempfile::tempdir().unwrap();
    let list = format!(
        "cmake_minimum_required(VERSION 3.16)
        project(hello C CXX)
        find_package(MPI 5.0 REQUIRED COMPONENTS C CXX)
        add_executable(hello {:?})
        target_link_libraries(hello MPI::MPI_C)
        add_custom_target(run ${{MPIEXEC_EXECUTABLE}} ${{MPIEXEC_NUMPROC_FLAG}} 2 $<TARGET_FILE:hello>)",
        source("tests/programs/hello.c")
    );
    std::fs::write(project.path().join("CMakeLists.txt"), list).unwrap();
    let path = format!("{}:{}", PREFIX.join("bin").display(), std::env::var("PATH").unwrap());
    text_of(limited("cmake").args(["-B", "out"]).env("PATH", path).current_dir(&project));
    let lines =
        lines_of(limited("cmake").args(["--build", "out", "-t", "run"]).current_dir(&project));
    assert_eq!(Vec::from_iter(lines.iter().filter(|it| it.starts_with("Unisono"))), TWO_GREETINGS);
}

#[test]
fn mpiexec_starts_several_programs_as_one_job() {
    let hello = build("hello");
    let mut job = mpiexec("--oversubscribe --bind-to=none");
    job.arg(&hello).args(["it's $HOME", ":", "-n", "2"]).arg(&hello);
    let expected = [
        "Unisono: 0 of 3 heard 2 in program 0 [it's $HOME]",
        "Unisono: 1 of 3 heard 0 in program 1 []",
        "Unisono: 2 of 3 heard 1 in program 1 []",
    ];
    assert_eq!(lines_of(&mut job), expected);
}

#[test]
fn mpiexec_passes_variables_and_the_directory() {
    let mut job = mpiexec("-wdir / -env A 1 -x B=2 sh -c");
    assert_eq!(text_of(job.arg("echo $A $B $(pwd)")), "1 2 /\n");
}

#[test]
fn mpiexec_names_what_is_wrong_with_its_arguments() {
    for (flags, complaint) in [
        ("-n 2", "no program is named"),
        ("-n two true", "no number of ranks"),
        ("-bogus 1 true", "-bogus is no option"),
        ("-n", "-n needs a value"),
    ] {
        let output = mpiexec(flags).output().unwrap();
        assert!(
            output.status.code() == Some(2) && lossy(&output.stderr).contains(complaint),
            "{output:?}"
        );
    }
}
