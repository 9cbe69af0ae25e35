//! A few seconds of `scripts/soak`, and proof that each of its checks can fail.

use crate::*;
use std::path::Path;

fn soak(arguments: &str) -> Ended {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-hosts"));
    // `cargo test` builds the examples, unless it is told which tests to build.
    command.arg("4").arg(Path::new(LAUNCHER).with_file_name("examples/soak"));
    Job::start(command.args(arguments.split_whitespace()).stdin(Stdio::null())).end()
}

#[test]
fn a_short_soak_passes_and_each_sabotage_is_caught() {
    if !rustix::process::geteuid().is_root() {
        return drop(hosts::among_hosts("4"));
    }
    assert!(soak("0.1 1").expect(0, "").out.contains("soak: passed"));
    for (arguments, complaint) in [
        ("1 1 --sabotage byte", "wrong byte"),
        ("1 1 --sabotage order", "wrong order"),
        ("1 1 --sabotage death", "Launched rank"),
        ("1 1 --sabotage hang --patience 2", "hang: no progress by"),
        ("0.06 1 --sabotage leak", "growth: heap KiB of Launched"),
    ] {
        let Ended { err, .. } = soak(arguments).expect(1, "soak: FAILED: ");
        let verdict = err.rsplit("soak: FAILED: ").next().unwrap();
        assert!(verdict.contains(complaint), "{arguments}: {err}");
        assert!(
            !arguments.contains("leak") || verdict.contains("descriptors of Launched"),
            "{err}"
        );
    }
}
