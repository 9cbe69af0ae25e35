//! mpi4py's own tests, less those of unsupported areas. `docs/mpi.md` explains each exclusion.

use crate::*;

const EXCLUDED_MODULES: &str = "test_(file|io|spawn|dynproc|session|p2p_buf_part)";
const EXCLUDED_TESTS: [&str; 5] = [
    "testIAgree",
    "TestErrhandlerFile.",
    "testSafeFreeCreated",
    "TestProcessPool.",
    "TestErrhandlerSession.",
];

/// These use no other rank, and are slow.
const LOCAL_MODULES: &str = "test_(datatype|pack|doc|package|toplevel|util_dtlib|util_pool)";

/// These loop over all ranks on every rank, and are slow.
const ACCESS_MODULES: &str = "test_rma";

/// Builds mpi4py with our `mpicc`, unless that was done. Returns where it is.
fn package(references: &Path) -> &'static Path {
    static PACKAGE: OnceLock<PathBuf> = OnceLock::new();
    PACKAGE.get_or_init(|| {
        let package = references.join("built");
        if !package.exists() {
            let mut pip = Command::new(references.join("bin/pip"));
            pip.args([
                "install",
                "--no-build-isolation",
                "--no-deps",
                "--no-cache-dir",
                "--target",
            ]);
            pip.args([&package, &references.join("mpi4py")]).env("CFLAGS", "-O0 -g0");
            text_of(pip.env("MPI4PY_BUILD_MPICC", PREFIX.join("bin/mpicc")));
        }
        package
    })
}

fn passes(ranks: usize, driver: &str) {
    let Some(references) = references() else { return };
    let over_shm = || Some(mpiexec(&format!("-n {ranks} --driver shm")));
    let Some(mut job) = (if driver == "xdp" { over_xdp(ranks) } else { over_shm() }) else {
        return;
    };
    job.args(["-x", &format!("PYTHONPATH={}", package(&references).display())]);
    job.args([references.join("bin/python"), references.join("mpi4py/test/main.py")]);
    job.args(["--quiet", "--failfast", "-e", EXCLUDED_MODULES]);
    job.args(EXCLUDED_TESTS.iter().flat_map(|pattern| ["-x", pattern]));
    if (ranks, driver) != (1, "shm") && !is_thorough() {
        // NumPy's arrays repeat each test several times over, with the same calls of the library.
        job.args(["-e", LOCAL_MODULES, "--no-numpy"]);
    }
    if ranks != 2 && !is_thorough() {
        job.args(["-e", ACCESS_MODULES]);
    }
    let output = job.output().unwrap();
    let report = lossy(&output.stderr);
    let counts = report.lines().filter_map(|line| line.strip_prefix("Ran ")?.split(' ').next());
    let counts: Vec<u32> = counts.map(|count| count.parse().unwrap()).collect();
    let is_whole = counts.len() == ranks && counts.iter().all(|&count| count > 1000);
    assert!(output.status.success() && is_whole, "{}\n{report}", output.status);
    println!("{report}");
}

#[test]
fn one_rank_over_shm() {
    passes(1, "shm");
}

#[test]
fn two_ranks_over_shm() {
    passes(2, "shm");
}

#[test]
fn five_ranks_over_shm() {
    passes(5, "shm");
}

#[test]
fn one_rank_over_xdp() {
    passes(1, "xdp");
}

#[test]
fn two_ranks_over_xdp() {
    passes(2, "xdp");
}

#[test]
fn five_ranks_over_xdp() {
    passes(5, "xdp");
}
