//! Runs a test again among test hosts.

use std::process::Command;

/// The arguments that make this test binary run the current test alone.
pub fn this_test() -> Vec<String> {
    let binary = std::env::current_exe().unwrap().display().to_string();
    let name = std::thread::current().name().unwrap().to_owned();
    let flags = ["--exact", "--include-ignored", "--nocapture", "--quiet"].map(String::from);
    [binary, name].into_iter().chain(flags).collect()
}

/// The remote shell, if the test is on host h1 of `layout`. Otherwise the test has been run there,
/// or skipped for want of root, and the caller should return.
pub fn among_hosts(layout: &str) -> Option<String> {
    if let Ok(rsh) = std::env::var("UNISONO_TEST_RSH") {
        return Some(rsh);
    }
    if !rustix::process::geteuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "CI must run the driver tests, as root");
        // Past the test harness, which would swallow it.
        let _ = rustix::io::write(std::io::stderr(), b"skipped a driver test: it needs root\n");
        return None;
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-hosts");
    let output =
        Command::new(script).args([layout, "timeout", "200"]).args(this_test()).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}\n{printed}",
        output.status
    );
    None
}

/// Runs a shell command that must succeed, and returns what it printed.
pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
