//! C programs that check themselves.

use crate::{build, lines_of, lossy, mpiexec, over_xdp};

/// Runs a program alone and in company, over shared memory and the network, at both kinds of thread level.
fn passes_everywhere(name: &str) {
    let program = build(name);
    for (ranks, flags) in [
        (1, ""),
        (2, ""),
        (5, "-x LEVEL=multiple"),
        (2, "--driver udp -x LEVEL=multiple"),
        (3, "--driver tcp"),
    ] {
        let lines = lines_of(mpiexec(&format!("-n {ranks} {flags}")).arg(&program));
        assert_eq!(lines, vec!["passed"; ranks]);
    }
    if let Some(mut job) = over_xdp(2) {
        assert_eq!(lines_of(job.arg(&program)), ["passed"; 2]);
    }
}

#[test]
fn messages_arrive_in_every_mode_size_and_layout() {
    passes_everywhere("messages");
}

#[test]
fn bad_arguments_give_the_standards_classes() {
    passes_everywhere("errors");
}

#[test]
fn threads_block_and_make_communicators_at_once() {
    passes_everywhere("threads");
}

#[test]
fn group_messages_and_the_corners_of_collectives_work() {
    passes_everywhere("groups");
}

#[test]
fn windows_of_every_flavour_take_every_access_in_every_epoch() {
    passes_everywhere("windows");
}

#[test]
fn a_rank_that_dies_with_a_windows_lock_fails_those_who_wait_for_it() {
    let program = build("windows");
    for lock in ["exclusive", "shared"] {
        for driver in ["shm", "udp"] {
            let mut job = mpiexec(&format!("-n 3 --driver {driver}"));
            assert_eq!(lines_of(job.arg(&program).arg(lock)), ["passed"; 2]);
        }
    }
}

#[test]
fn counts_may_exceed_an_int() {
    assert_eq!(lines_of(mpiexec("-n 2").arg(build("large"))), ["passed"; 2]);
}

#[test]
fn a_job_that_ends_badly_says_why() {
    let program = build("endings");
    for (way, status, complaint) in [
        ("abort", 42, "rank 2: MPI_Abort was called with the code 42"),
        ("fatal", 6, "rank 2: MPI_Send: there is no rank 99 among 3 (MPI_ERR_RANK"),
        ("port", 55, "MPI_Close_port: Unisono lacks this part of MPI (Dynamic"),
        ("kill", 137, "rank 2 was ended by signal 9"),
        ("exit", 58, "MPI_Recv: rank 2 is gone"),
        ("operator", 9, "MPI_Abort was called with the code 9"),
        ("early", 16, "MPI_Barrier: MPI_Init has not been called"),
        ("late", 16, "MPI_Barrier: MPI_Finalize has been called"),
    ] {
        let output = mpiexec("-n 3").arg(&program).arg(way).output().unwrap();
        let is_explained = lossy(&output.stderr).contains(complaint);
        assert!(output.status.code() == Some(status) && is_explained, "{way}: {output:?}");
        assert!(way != "abort" || lossy(&output.stdout).contains("last words"));
    }
}

#[test]
fn survivors_shrink_their_communicator_and_go_on() {
    assert_eq!(lines_of(mpiexec("-n 3").arg(build("endings")).arg("survive")), ["passed"; 2]);
}

#[test]
fn intels_constants_are_understood_on_request() {
    let program = build("intel");
    assert_eq!(lines_of(mpiexec("-n 2 -x UNISONO_MPI_HEADER=intel").arg(&program)), ["passed"; 2]);
    let refused = mpiexec("-x UNISONO_MPI_HEADER=other").arg(&program).output().unwrap();
    assert!(lossy(&refused.stderr).contains("UNISONO_MPI_HEADER is \"other\""), "{refused:?}");
}
