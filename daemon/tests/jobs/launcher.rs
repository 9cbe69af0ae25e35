use crate::*;
use std::io::Write;

fn run(command: &mut Command) -> Ended {
    Job::start(command).end()
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn lines_are_never_mixed() {
    let text = r#"for i in 1 2 3; do printf "$UNISONO_RANK"; sleep 0.15; head -c 100000 /dev/zero | tr '\0' "$UNISONO_RANK"; echo; done
        printf "end$UNISONO_RANK"; echo problem >&2"#;
    let ended = run(&mut script("-q -n 3", text)).expect(0, "");
    let long = ["0", "1", "2"].map(|digit| digit.repeat(100_001));
    let expected = long.iter().flat_map(|line| [line.as_str(); 3]).chain(["end0", "end1", "end2"]);
    assert!(sorted_lines(&ended.out).into_iter().eq(expected));
    assert_eq!(ended.err, "problem\n".repeat(3));
}

#[test]
fn input_goes_to_rank_0_alone_and_comes_out_unchanged() {
    let mut job = Job::start(launcher("-q -n 3 cat").stdin(Stdio::piped()));
    let mut input = job.launcher.stdin.take().unwrap();
    let text = "x".repeat(3_000_000) + "\r\n\0no newline";
    std::thread::scope(|threads| {
        threads.spawn(|| input.write_all(text.as_bytes()).map(|()| drop(input)));
        assert!(job.succeed().out == text);
    });
}

#[test]
fn arguments_and_variables_stay_text_through_a_remote_shell() {
    let directory = tempfile::Builder::new().prefix("it's a $dir").tempdir().unwrap();
    let (copy, rsh) = (directory.path().join("unisono"), directory.path().join("rsh"));
    assert!(Command::new("cp").arg(LAUNCHER).arg(&copy).status().unwrap().success());
    std::fs::write(&rsh, "echo \"Welcome to $1\"; cd /; exec env -i PATH=\"$PATH\" sh -c \"$2\"")
        .unwrap();
    let nasty = "a b'\"; $(echo x) `y` *";
    let mut command = Command::new(copy);
    command.args([
        "run",
        "-n",
        "2",
        "--hosts",
        "a,b",
        "--rsh",
        "sh rsh",
        "-x",
        "PASSED",
        "-x",
        "SET=1=2",
        "--spin-us",
        "5",
    ]);
    command.args([
        "sh",
        "-c",
        r#"echo "$1|$PASSED|$SET|$UNISONO_SPIN_US|$UNISONO_SEAL|$UNISONO_SIZE|$(ls)""#,
        "sh",
        nasty,
    ]);
    let ended =
        run(command.env("PASSED", nasty).env("UNISONO_SEAL", "off").current_dir(&directory))
            .expect(0, "Welcome to b");
    assert_eq!(ended.out, format!("{nasty}|{nasty}|1=2|5|off|2|rsh\nunisono\n").repeat(2));
}

#[test]
fn pinning_is_shown_and_can_be_changed() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..1024).filter(|&cpu| allowed.is_set(cpu)).collect();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let show = "echo $UNISONO_RANK $(nproc) $(grep Cpus_allowed_list /proc/self/status | cut -f2)";
    assert_eq!(
        run(&mut script("-n 1", show)).expect(0, &format!("rank 0 on CPU {first}")).out,
        format!("0 1 {first}\n")
    );
    let ended = run(&mut script(&format!("-n 2 --bind {last},{first}"), show))
        .expect(0, &format!("CPUs {last},{first}"));
    assert_eq!(sorted_lines(&ended.out), [format!("0 1 {last}"), format!("1 1 {first}")]);
    for flags in ["-n 1 --bind none".into(), format!("-n {}", cpus.len() + 1)] {
        assert!(
            run(&mut script(&flags, show))
                .expect(0, "unpinned")
                .out
                .contains(&format!("0 {} ", cpus.len()))
        );
    }
}

#[test]
#[cfg(feature = "hwloc")]
fn ranks_are_placed_by_the_topology_that_hwloc_finds() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    if !(allowed.is_set(0) && allowed.is_set(1)) {
        return;
    }
    let pinned = |shape: &str, flags, shown| {
        let text = "echo $UNISONO_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)";
        let mut command = Command::new("taskset");
        command.args(["-c", "0,1", LAUNCHER, "run"]).args(str::split(flags, ' '));
        command.args(["sh", "-c", text]).env("HWLOC_SYNTHETIC", shape).stdin(Stdio::null());
        sorted_lines(&run(&mut command).expect(0, shown).out).join(", ")
    };
    assert_eq!(pinned("core:1 pu:2", "-n 1 --bind core", "rank 0 on CPUs [0-1]"), "0 0-1");
    let two_nodes = "package:2 [numa] core:1 pu:1";
    assert_eq!(pinned(two_nodes, "-n 3 --bind numa", "(NUMA nodes 0-1)"), "0 0, 1 1, 2 0");
}

#[test]
fn a_hostfile_places_the_ranks_and_this_host_needs_no_login() {
    let directory = tempfile::tempdir().unwrap();
    let with_file = |text: &str, flags: &str| {
        std::fs::write(directory.path().join("hosts"), text).unwrap();
        run(script(&format!("--hostfile hosts {flags}"), "echo $UNISONO_RANK")
            .current_dir(&directory))
    };
    let own = rustix::system::uname().nodename().to_string_lossy().to_uppercase();
    assert_eq!(with_file(&format!("{own}\n{own}\n"), "").expect(0, "").out.lines().count(), 2);
    with_file("a\nb slots=x\n", "").expect(255, "hosts: line 2: \"x\" is no number of ranks");
}

#[test]
fn the_first_failure_gives_the_status_and_ends_even_stubborn_ranks() {
    let text = "case $UNISONO_RANK in 0) trap '' TERM; sleep 100;; 1) sleep 0.5; exit 4;; 2) exit 3;; *) sleep 100;; esac";
    run(&mut script("-n 4", text)).expect(3, "rank 2 exited with status 3");
    run(&mut script("-n 2", "[ $UNISONO_RANK = 0 ] || kill -SEGV $$"))
        .expect(139, "rank 1 was ended by signal 11");
}

#[test]
fn a_rank_that_fails_over_anothers_leaving_counts_as_later() {
    if std::env::var("UNISONO_RANK").as_deref() == Ok("1") {
        drop(unisono::init());
        std::thread::sleep(Duration::from_millis(200));
        std::process::exit(7);
    }
    as_rank(|endpoint| endpoint.recv::<u8>(1, 0, &mut []).map(drop));
    Job::of_this_test("-n 2").end().expect(7, "rank 1 is gone");
}

#[test]
fn mistakes_get_a_message_that_names_them() {
    for (flags, status, message) in [
        ("-n 2 no-such-program", 127, "no-such-program: No such file"),
        ("-n 2 /etc/passwd", 126, "Permission denied"),
        ("-n 0 true", 2, "not in 1..=65536"),
        (
            "-n 2 --driver pigeon true",
            255,
            "--driver: driver takes auto|shm|xdp|udp|tcp|verbs, not \"pigeon\"",
        ),
        ("-n 2 --bind 60000 true", 255, "CPU 60000 is not among those allowed"),
        ("-n 2 --hosts a,b --rsh false true", 255, "cannot start an agent on"),
        ("-n 2 --hosts a --rsh no-such-shell true", 255, "starting no-such-shell"),
        ("-n 2 --config /no/such/file true", 255, "/no/such/file: No such file"),
        ("-n 2 -x NOT_SET_ANYWHERE true", 255, "NOT_SET_ANYWHERE: the variable is not set"),
    ] {
        run(&mut launcher(flags)).expect(status, message);
    }
}

#[test]
fn signals_reach_every_rank() {
    let text =
        "trap 'echo got usr1' USR1; trap 'exit 9' INT; echo pid $$; while :; do sleep 0.05; done";
    let mut job = Job::start(&mut script("-n 2", text));
    let ranks = [job.next_pid(), job.next_pid()];
    job.signal(Signal::USR1);
    assert_eq!([job.next_line("got"), job.next_line("got")], ["usr1", "usr1"]);
    job.signal(Signal::TSTP);
    let all = [ranks[0], ranks[1], Pid::from_child(&job.launcher)];
    eventually(|| all.iter().all(|&pid| matches!(state_of(pid).unwrap().0, 'T' | 'D')));
    job.signal(Signal::CONT);
    eventually(|| all.iter().all(|&pid| state_of(pid).unwrap().0 != 'T'));
    job.signal(Signal::INT);
    job.end().expect(9, "exited with status 9");
}

#[test]
fn no_process_outlives_the_job_however_it_ends() {
    for victims in ["none", "launcher", "agent", "both"] {
        // Only the agent can find a process that has left its rank's group.
        let escape = if matches!(victims, "none" | "launcher") { "setsid" } else { "" };
        let text = format!(
            "echo pid $$; sleep 100 & echo pid $!; {escape} sleep 100 & echo pid $!; [ {victims} = none ] || wait"
        );
        let mut job = Job::start(&mut script("-n 2", &text));
        let mut pids: Vec<_> = (0..6).map(|_| job.next_pid()).collect();
        if victims != "none" {
            let agent = state_of(pids[0]).unwrap().1;
            pids.push(agent);
            if victims == "both" {
                send(agent, Signal::STOP);
            }
            if victims != "agent" {
                job.signal(Signal::KILL);
            }
            if victims != "launcher" {
                let _ = rustix::process::kill_process(agent, Signal::KILL);
            }
        }
        let status = job.end().status;
        assert_eq!(
            status,
            [("none", 0), ("agent", 255)].iter().find(|it| it.0 == victims).map(|it| it.1)
        );
        eventually(|| pids.iter().all(|&pid| state_of(pid).is_none()));
    }
}

#[test]
fn a_closed_or_full_output_ends_the_job() {
    let mut piped = launcher("-q -n 2 yes").stdout(Stdio::piped()).spawn().unwrap();
    piped.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(piped.wait().unwrap().code(), Some(141));
    let full = launcher("-q -n 1 echo lost")
        .stdout(std::fs::File::create("/dev/full").unwrap())
        .output()
        .unwrap();
    assert!(
        full.status.code() == Some(255)
            && String::from_utf8_lossy(&full.stderr).contains("No space left")
    );
}

#[test]
fn a_job_that_cannot_form_is_an_error_in_each_rank() {
    as_rank(|_| Ok(()));
    let with_rank_1 = |change: &str| {
        let mut command =
            script("-n 2", &format!("[ $UNISONO_RANK = 0 ] || {change}; exec \"$0\" \"$@\""));
        run(command.args(hosts::this_test()))
    };
    with_rank_1("exit 0").expect(1, "rank 1 ended before it had joined");
    with_rank_1("export UNISONO_DRIVER=udp")
        .expect(1, "differs from this rank in the driver setting");
    with_rank_1("\"$0\" \"$@\"").expect(1, "rank 1 has joined once already");
    Job::of_this_test("-n 2 --driver xdp").end().expect(1, "the xdp driver joins hosts");
}

#[test]
fn a_job_on_one_host_opens_no_network_socket() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 2, 100)?;
        let numbers = std::fs::read_dir("/proc/self/fd")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        // SAFETY: only asked for their kind, while nothing closes them.
        let descriptors =
            numbers.map(|number| unsafe { std::os::fd::BorrowedFd::borrow_raw(number) });
        let families: Vec<_> =
            descriptors.filter_map(|fd| rustix::net::sockopt::socket_domain(fd).ok()).collect();
        assert!(
            !families.is_empty()
                && families.iter().all(|&it| it == rustix::net::AddressFamily::UNIX)
        );
        all_to_all(endpoint, 1, 100)
    });
    Job::of_this_test("-n 2").succeed();
}
