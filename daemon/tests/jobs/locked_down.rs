//! Jobs in a tight sandbox, and what `unisono doctor` says there and elsewhere.

use crate::hosts::{among_hosts, shell, this_test};
use crate::nodes::Daemon;
use crate::*;

const AS_USER: &str = "setpriv --reuid 1001 --regid 1001 --clear-groups --bounding-set -all";

/// Among the test hosts, puts the programs where any user can run them, and returns true.
fn has_hosts() -> bool {
    let Some(_) = among_hosts("pair") else { return false };
    let rsh = format!("#!/bin/sh\nexec ip netns exec \"$1\" {AS_USER} sh -c \"$2\"\n");
    std::fs::write("/run/user-rsh", rsh).unwrap();
    shell(&format!(
        "chmod +x /run/user-rsh; mkdir /run/bin; touch /run/bin/unisono /run/bin/test
        mount --bind {LAUNCHER:?} /run/bin/unisono; mount --bind {:?} /run/bin/test",
        this_test()[0]
    ));
    true
}

/// Takes from all that this thread starts what a strict container would.
fn lock_down() {
    use libc::{SYS_bpf, SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup};
    use rustix::process::{Resource, Rlimit, setrlimit};
    shell("mount -t tmpfs -o ro,mode=000 none /dev/shm");
    let little = Some(64 << 10);
    setrlimit(Resource::Memlock, Rlimit { current: little, maximum: little }).unwrap();
    failures::deny(&[SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register]);
    failures::deny(&[SYS_bpf, libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
}

fn run_as(user: &str, arguments: &str) -> Ended {
    let mut command = Command::new("env");
    command.args(user.split_whitespace()).arg("/run/bin/unisono").args(arguments.split(' '));
    Job::start(command.current_dir("/").stdin(Stdio::null())).end()
}

/// Each of `findings` is a verdict and a subject, and then words from the lines that they open.
#[track_caller]
pub fn expect_findings(report: &str, findings: &[(&str, &str)]) {
    let report = report.replace("\n ", " ");
    for (opening, words) in findings {
        let is_it = |line: &str| line.starts_with(opening) && line.contains(words);
        assert!(report.lines().any(is_it), "no {opening:?} with {words:?} in\n{report}");
    }
}

#[test]
fn jobs_run_in_a_locked_down_container_and_say_which_path_they_took() {
    as_rank(|endpoint| {
        assert!(!rustix::process::geteuid().is_root() && std::fs::read_dir("/dev/shm").is_err());
        all_to_all(endpoint, 20, 8 << 20)?;
        let driver = |rank| endpoint.driver(rank).unwrap().to_string();
        println!(
            "{}: {}",
            endpoint.rank(),
            endpoint.ranks().map(driver).collect::<Vec<_>>().join(" ")
        );
        all_to_all(endpoint, 1, 100)
    });
    if !has_hosts() {
        return;
    }
    lock_down();
    let test = format!("/run/bin/test {}", this_test()[1..].join(" "));
    let no_attach = "using shm, without cross-memory attach: process_vm_readv: Operation not";
    let here = run_as(AS_USER, &format!("run -n 2 {test}")).expect(0, no_attach);
    assert!(here.out.contains("0: shm shm\n") && !here.err.contains("xdp"), "{here:?}");
    // The launcher stays root only to enter the hosts.
    let across = run_as("", &format!("run -n 4 --hosts h1,h2 --rsh /run/user-rsh {test}"))
        .expect(0, no_attach)
        .expect(0, "using udp, not xdp: opening an AF_XDP socket, which needs CAP_NET_RAW")
        .expect(0, "using plain sockets, not io_uring: ");
    assert!(across.out.contains("0: shm shm udp udp\n"), "{across:?}");
}

#[test]
fn doctor_names_what_a_locked_down_container_lacks_and_the_fix() {
    if !has_hosts() {
        return;
    }
    lock_down();
    expect_findings(
        &run_as(AS_USER, "doctor").expect(0, "").out,
        &[
            ("ok  shm", ""),
            ("ok  udp ", ""),
            ("ok  tcp", ""),
            ("no  attach", "process_vm_readv: Operation not permitted"),
            ("no  io_uring", "so: udp and tcp use plain sockets"),
            ("no  daemon", "fix: as root, `systemctl enable --now unisono`"),
            ("no  xdp eth0", "needs CAP_NET_RAW"),
            ("no  memlock", "the limit is 64 KiB"),
        ],
    );
    expect_findings(&run_as("", "doctor").out, &[("no  xdp eth0", "with bpf(2) allowed")]);
    shell("ip link set lo down");
    let no_loopback = run_as(AS_USER, "doctor").expect(1, "").out;
    expect_findings(&no_loopback, &[("ok  shm", ""), ("no  tcp", "no loopback interface")]);
    failures::deny(&[libc::SYS_memfd_create]);
    let no_memory = run_as(AS_USER, "doctor").expect(1, "").out;
    expect_findings(&no_memory, &[("no  shm", "shared memory: Operation not permitted")]);
}

#[test]
fn doctor_sends_nothing_and_attaches_only_where_told() {
    if !has_hosts() {
        return;
    }
    // Or else the kernel's own solicitations would count.
    shell("echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6");
    let sent = || shell("cat /sys/class/net/eth0/statistics/tx_packets");
    let before = sent();
    let plain = run_as("", "doctor").expect(0, "").out;
    expect_findings(
        &plain,
        &[("ok  xdp eth0", "`--attach eth0` tries the rest"), ("ok  io_uring", "")],
    );
    let told = run_as("", "doctor --attach eth0 --attach eth9").expect(1, "").out;
    expect_findings(
        &told,
        &[("ok  xdp eth0", "bound in generic mode"), ("no  xdp eth9", "no such")],
    );

    let daemon = Daemon::start(None, "xdp-group = 4242", "");
    let in_group = |group: u32, arguments| {
        let user = AS_USER.replace("--clear-groups", &format!("--groups {group}"));
        run_as(&format!("UNISONO_DAEMON={} {user}", daemon.socket.display()), arguments).out
    };
    expect_findings(
        &in_group(7, "doctor"),
        &[("ok  daemon", "answers"), ("no  xdp eth0", "user 1001 is not in the group 4242")],
    );
    expect_findings(&in_group(4242, "doctor"), &[("ok  xdp eth0", "the daemon would lend")]);
    expect_findings(&in_group(4242, "doctor --attach eth0"), &[("ok  xdp eth0", "was bound")]);
    assert_eq!(sent(), before);
}
