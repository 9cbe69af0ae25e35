//! C programs that check themselves.

use crate::{build, lines_of, mpiexec};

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
}

#[test]
fn messages_arrive_in_every_mode_size_and_layout() {
    passes_everywhere("messages");
}
