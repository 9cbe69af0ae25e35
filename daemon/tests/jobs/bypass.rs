//! AF_XDP sockets from the daemon and from the agent, and what SIGKILL leaves of it all.

use crate::hosts::{among_hosts, shell};
use crate::nodes::*;
use crate::*;
use std::io::Write;
use unisono::Driver;

const GROUP: u32 = 4242;

/// Ranks on every host share a path, so each daemon's socket is linked under its host's name.
const RSH: &str = r#"#!/bin/sh
exec ip netns exec "$1" env UNISONO_DAEMON="/run/$1.sock" $AS_USER sh -c "$2"
"#;

/// A daemon on each host of a pair, and copies of the programs that any user can run.
fn prepare(config: &str) -> [Daemon; 2] {
    let test = &hosts::this_test()[0];
    std::fs::write("/run/rsh-with-daemon", RSH).unwrap();
    shell(&format!(
        "chmod +x /run/rsh-with-daemon; touch /run/unisono /run/test
        mount --bind {LAUNCHER:?} /run/unisono; mount --bind {test:?} /run/test"
    ));
    [1, 2].map(|host| {
        let daemon = Daemon::start(Some(host), config, "");
        std::os::unix::fs::symlink(&daemon.socket, format!("/run/h{host}.sock")).unwrap();
        daemon
    })
}

/// Starts this test as a job of a user with no capabilities, in `group`.
fn job_in(group: u32, flags: &str) -> Job {
    let mut command = Command::new("/run/unisono");
    let user = format!("setpriv --reuid 1001 --regid 1001 --groups {group} --bounding-set -all");
    command.args(["run", "-q", "--hosts", "h1,h2", "--rsh", "/run/rsh-with-daemon"]);
    command.args(flags.split_whitespace()).arg("/run/test").args(&hosts::this_test()[1..]);
    Job::start(command.env("AS_USER", user).current_dir("/").stdin(Stdio::piped()))
}

/// Of the datagrams of an exchange between all ranks, how many came, and how many by AF_XDP.
fn exchange(endpoint: &Endpoint) -> Result<(u64, u64)> {
    let before = endpoint.net_counters();
    (0..20).try_for_each(|_| all_to_all(endpoint, 5, 1000))?;
    let after = endpoint.net_counters();
    let received = after.packets.packets_received - before.packets.packets_received;
    Ok((received, after.received_by_xdp - before.received_by_xdp))
}

/// At each line of input, all ranks have an exchange and say which way it came.
fn exchange_on_demand(endpoint: &mut Endpoint) -> Result<()> {
    loop {
        // Rank 0 is out of the library meanwhile, and the others sleep in it.
        let mut goes_on = [0u8];
        if endpoint.rank() == Rank(0) {
            goes_on[0] = std::io::stdin().lines().next().is_some().into();
            (1..endpoint.size()).try_for_each(|rank| endpoint.send(rank, 1 << 40, &goes_on))?;
        } else {
            endpoint.recv(0, 1 << 40, &mut goes_on)?;
        }
        if goes_on == [0] {
            return Ok(());
        }
        let far = (endpoint.rank().0 + endpoint.size() / 2) % endpoint.size();
        // A veth cannot steer, and delivers on the sender's queue: so one peer's share comes here.
        let peers = u64::from(endpoint.size() / 2);
        match (exchange(endpoint)?, endpoint.driver(far)?) {
            ((1.., 0), Driver::Udp) => println!("by udp"),
            ((all, by_xdp), Driver::Xdp) if by_xdp > all / peers * 3 / 4 => println!("by xdp"),
            mixed => println!("by {mixed:?}"),
        }
    }
}

impl Job {
    fn ways(&mut self, ranks: usize) -> String {
        writeln!(self.launcher.stdin.as_ref().unwrap()).unwrap();
        let mut ways: Vec<_> = (0..ranks).map(|_| self.next_line("by")).collect();
        ways.sort();
        ways.join(" ")
    }

    #[track_caller]
    fn finish(mut self) -> Ended {
        drop(self.launcher.stdin.take());
        self.succeed()
    }
}

fn give_the_pair_four_queues() {
    shell(
        "ip -n h1 link delete eth0
        queues='numrxqueues 4 numtxqueues 4'
        ip -n h1 link add eth0 $queues type veth peer name eth0 $queues netns h2
        for i in 1 2; do ip -n h$i address add 198.18.0.$i/24 dev eth0; ip -n h$i link set eth0 up; done",
    );
    eventually(|| shell("ip -n h1 link; ip -n h2 link").matches("state UP").count() == 2);
}

fn queues(daemon: &Daemon) -> u64 {
    daemon.status()["nodes"][0]["queues"].as_u64().unwrap()
}

#[test]
fn unprivileged_ranks_get_af_xdp_from_the_daemon_lose_it_and_regain_it() {
    as_rank(exchange_on_demand);
    let Some(_) = among_hosts("pair") else { return };
    let mut daemons = prepare(&format!("xdp-group = {GROUP}"));
    let mut job = job_in(GROUP, "-n 2");
    assert_eq!(job.ways(2), "xdp xdp");
    for _ in 0..2 {
        daemons.iter_mut().for_each(Daemon::kill);
        assert!(!shell("ip -n h1 link; ip -n h2 link").contains("xdp"));
        assert_eq!(job.ways(2), "udp udp");
        daemons.iter_mut().for_each(Daemon::revive);
        eventually(|| {
            daemons
                .iter()
                .all(|daemon| daemon.status()["jobs"][0]["ranks"][0]["report"]["queue"].is_object())
        });
        assert_eq!(job.ways(2), "xdp xdp");
    }
    assert_eq!(job.finish().err.matches("using udp").count(), 0);
    eventually(|| daemons.iter().all(|daemon| queues(daemon) == 0));

    let mut job = job_in(GROUP + 1, "-n 2");
    assert_eq!(job.ways(2), "udp udp");
    assert!(daemons[0].show("").contains("rank 0: no xdp: "));
    assert_eq!(job.finish().err.matches("is not in the group 4242").count(), 1);
    job_in(GROUP + 1, "-n 2 --driver xdp").end().expect(1, "is not in the group 4242");
}

#[test]
fn four_ranks_a_host_all_use_af_xdp_on_a_multi_queue_veth_with_native_attach() {
    as_rank(exchange_on_demand);
    let Some(_) = among_hosts("pair") else { return };
    give_the_pair_four_queues();
    let daemons = prepare(&format!("xdp-group = {GROUP}\n[interface.eth0]\nnative = true"));
    let mut job = job_in(GROUP, "-n 8");
    assert_eq!(job.ways(8), ["xdp"; 8].join(" "));
    assert_eq!(daemons.each_ref().map(queues), [4, 4]);
    assert!(!shell("ip link").contains("xdpgeneric"));
    job.finish();
}

#[test]
fn with_no_daemon_a_root_agent_lends_queues_to_all_its_ranks() {
    as_rank(exchange_on_demand);
    let Some(rsh) = among_hosts("pair") else { return };
    give_the_pair_four_queues();
    let flags = "-n 8 --hosts h1,h2 --driver xdp --interface eth0 --xdp-mode native";
    // Each job must find the last one's program gone.
    for _ in 0..3 {
        let mut command = launcher(&format!("{flags} --rsh {rsh}"));
        let mut job = Job::start(command.args(hosts::this_test()).stdin(Stdio::piped()));
        assert_eq!(job.ways(8), ["xdp"; 8].join(" "));
        job.finish();
    }
}

#[test]
fn a_job_starts_over_udp_under_a_stopped_daemon_and_gets_af_xdp_when_that_runs_again() {
    as_rank(exchange_on_demand);
    let Some(_) = among_hosts("pair") else { return };
    let daemons = prepare(&format!("xdp-group = {GROUP}\n[interface.eth0]\nsteer = true"));
    daemons.iter().for_each(|daemon| send(daemon.pid(), Signal::STOP));
    let mut job = job_in(GROUP, "-n 2");
    assert_eq!(job.ways(2), "udp udp");
    daemons.iter().for_each(|daemon| send(daemon.pid(), Signal::CONT));
    eventually(|| daemons.iter().all(|daemon| daemon.show("").contains(": no flow steering: ")));
    assert_eq!(job.ways(2), "xdp xdp");
    job.finish().expect(0, "using udp, not xdp: the daemon has not answered");
}

#[test]
fn a_user_gets_no_more_queues_than_the_quota() {
    as_rank(exchange_on_demand);
    let Some(_) = among_hosts("pair") else { return };
    let _daemons = prepare(&format!("xdp-group = {GROUP}\n[quota]\nqueues = 0"));
    let mut job = job_in(GROUP, "-n 2");
    assert_eq!(job.ways(2), "udp udp");
    job.finish().expect(0, "the operator can raise quota.queues");
}

#[test]
fn two_hundred_rounds_of_sigkill_leak_nothing() {
    as_rank(|endpoint| {
        println!("pid {}", std::process::id());
        (0..100_000).try_for_each(|_| all_to_all(endpoint, 2, 1 << 16))
    });
    let Some(_) = among_hosts("pair") else { return };
    shell("mount -t tmpfs tmpfs /dev/shm");
    let mut daemons = prepare(&format!("xdp-group = {GROUP}"));
    // Processes, sockets, XDP programs and files, and the descriptors that the daemons hold.
    let traces = |daemons: &[Daemon; 2]| {
        let entries = |path: String| std::fs::read_dir(path).unwrap().flatten();
        let pids = entries("/proc".into())
            .filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        let processes = pids.filter_map(state_of).count();
        let of_daemon = |daemon: &Daemon| {
            let pid = daemon.pid().as_raw_pid();
            let table = |name| std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap();
            let sockets = ["unix", "udp", "udp6"].map(|name| table(name).lines().count());
            let files = entries(daemon.directory.path().display().to_string()).count();
            (entries(format!("/proc/{pid}/fd")).count(), sockets, files)
        };
        let programs = shell("ip -n h1 link; ip -n h2 link").matches("xdp").count();
        let files = ["/dev/shm", "/run"].map(|path| entries(path.into()).count());
        (processes, daemons.each_ref().map(of_daemon), programs, files)
    };
    let before = traces(&daemons);
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..200 {
        let mut job = job_in(GROUP, "-n 3 --spin-us 0");
        let mut victims = vec![Pid::from_child(&job.launcher)];
        if rng.u32(..4) > 0 {
            let rank = job.next_pid();
            victims.extend([rank, state_of(rank).unwrap().1]);
        }
        std::thread::sleep(Duration::from_micros(rng.u64(..15_000)));
        let daemon = daemons.get_mut(rng.usize(..5));
        let killed = daemon.map(|daemon| (daemon.kill(), daemon).1);
        send(rng.choice(victims).unwrap(), Signal::KILL);
        killed.into_iter().for_each(Daemon::revive);
        assert_ne!(job.end().status, Some(0), "round {round}");
        if round % 20 == 19 {
            eventually(|| traces(&daemons) == before);
        }
    }
    let mut job = job_in(GROUP, "-n 2 --driver xdp");
    job.next_pid();
    job.signal(Signal::TERM);
    job.end();
}
