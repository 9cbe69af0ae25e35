//! Jobs on several networks with no IP route between them.

use crate::hosts::{among_hosts, shell};
use crate::*;
use unisono::group::Op;
use unisono::mailbox::{Address, Mailbox};
use unisono::{Driver, Error};

/// A cluster file in the test hosts' own `/run`. Networks are as `layout` has them, each with the
/// driver at its place in `drivers`, and machines whose names start with g are gateways.
pub fn cluster_file(layout: &str, drivers: &str, more: &str) -> &'static str {
    let network = |(index, (machines, driver)): (usize, (&str, &str))| {
        let machines = Vec::from_iter(machines.split(','));
        format!("[[network]]\nname = 'net{index}'\ndriver = '{driver}'\nmachines = {machines:?}\n")
    };
    let networks =
        String::from_iter(layout.split('/').zip(drivers.split('/')).enumerate().map(network));
    let gateways = layout.split(['/', ',']).filter(|name| name.starts_with('g'));
    let gateways = Vec::from_iter(std::collections::BTreeSet::from_iter(gateways));
    std::fs::write(
        "/run/site.toml",
        format!("{networks}[gateways]\nmachines = {gateways:?}\n{more}"),
    )
    .unwrap();
    "/run/site.toml"
}

fn job_on(file: &str, rsh: &str, flags: &str) -> Job {
    Job::of_this_test(&format!("--cluster {file} --rsh {rsh} {flags}"))
}

/// The one process on a machine that only forwards.
fn agent_on(gateway: &str) -> Pid {
    Pid::from_raw(shell(&format!("ip netns pids {gateway}")).trim().parse().unwrap()).unwrap()
}

fn bytes_received(host: &str, interface: &str) -> u64 {
    let path = format!("/sys/class/net/{interface}/statistics/rx_bytes");
    shell(&format!("ip netns exec {host} cat {path}")).trim().parse().unwrap()
}

fn gateways_to(endpoint: &Endpoint, peer: u32) -> Result<String> {
    Ok(endpoint.lanes(peer)?.map_or(String::new(), |lanes| lanes.gateways.join(" ")))
}

const ONE_GATEWAY: &str = "a1,a2,g/g,b1,b2";
const TWO_GATEWAYS: &str = "a1,a2,g1,g2/g1,g2,b1,b2";

#[test]
fn messages_and_groups_cross_a_gateway_between_any_two_drivers() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 12, 1 << 20)?;
        let (rank, mut total) = (endpoint.rank().0, vec![0; 20_000]);
        endpoint.world().allreduce(Op::Sum, &vec![rank; total.len()], &mut total)?;
        assert!(total.iter().all(|&sum| sum == 6));
        assert_eq!(gateways_to(endpoint, rank ^ 2)?, "g");
        assert_eq!(gateways_to(endpoint, rank ^ 1)?, "");
        println!("rank {rank}: {} {}", endpoint.driver(rank ^ 1)?, endpoint.driver(rank ^ 2)?);
        endpoint.world().barrier()
    });
    let Some(rsh) = among_hosts(ONE_GATEWAY) else { return };
    assert!(shell("ip route get 198.18.1.4 2>&1 || true").contains("unreachable"));
    for (drivers, east, west) in [
        ("xdp/tcp", "xdp xdp", "tcp tcp"),
        ("auto/auto", "xdp xdp", "xdp xdp"),
        ("tcp/tcp", "tcp tcp", "tcp tcp"),
        ("auto/tcp", "xdp tcp", "tcp tcp"),
        ("udp/xdp", "udp udp", "xdp xdp"),
    ] {
        let Ended { out, err, .. } =
            job_on(cluster_file(ONE_GATEWAY, drivers, ""), &rsh, "-n 4 -q").succeed();
        assert!(
            out.contains(&format!("rank 0: {east}")) && out.contains(&format!("rank 3: {west}")),
            "{drivers}: {out}"
        );
        assert_eq!(err, "", "{drivers}");
    }
}

#[test]
fn a_mailbox_in_one_cluster_serves_both() {
    as_rank(|endpoint| {
        let (endpoint, soon) = (&*endpoint, Instant::now() + Duration::from_secs(60));
        if endpoint.rank() == Rank(3) {
            let mut mailbox = Mailbox::create(endpoint, "lengths")?;
            for _ in 0..3 * 20 {
                let letter = mailbox.recv()?;
                letter.reply(&(letter.source(), letter.read::<&str>()?.len()))?;
            }
            return Ok(());
        }
        let lengths = Address::wait_for(endpoint, "lengths", soon)?;
        for len in (0..20).map(|bits| 1 << bits) {
            assert_eq!(
                lengths.request::<(Rank, usize)>(&"x".repeat(len), soon)?,
                (endpoint.rank(), len)
            );
        }
        Ok(())
    });
    let Some(rsh) = among_hosts(ONE_GATEWAY) else { return };
    job_on(cluster_file(ONE_GATEWAY, "xdp/tcp", ""), &rsh, "-n 4").succeed();
}

#[test]
fn each_cluster_may_have_its_own_gateway_with_a_third_network_between() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 20, 1 << 20)?;
        assert_eq!(
            gateways_to(endpoint, 1 - endpoint.rank().0)?,
            ["g1 g2", "g2 g1"][endpoint.rank().index()]
        );
        endpoint.world().barrier()
    });
    const LAYOUT: &str = "a,g1/g1,g2/g2,b";
    let Some(rsh) = among_hosts(LAYOUT) else { return };
    shell("ip -n g1 link set eth1 mtu 1280; ip -n g2 link set eth1 mtu 1280");
    for drivers in ["auto/auto/auto", "xdp/tcp/udp", "tcp/udp/tcp"] {
        job_on(cluster_file(LAYOUT, drivers, ""), &rsh, "-n 2").succeed();
    }
}

#[test]
fn ranks_know_their_nodes_and_each_network_has_a_module() {
    as_rank(|endpoint| {
        let places =
            endpoint.ranks().map(|rank| endpoint.location(rank)).collect::<Result<Vec<_>>>()?;
        let places = places
            .iter()
            .map(|it| format!("{} {} {} {}", it.machine, it.node, it.node_name, it.network_name));
        assert_eq!(
            Vec::from_iter(places),
            ["a1 0 a1 net0", "a1 0 a1 net0", "a2 1 a2 net0", "b1 2 pair net1", "b2 2 pair net1"]
        );
        let (rank, node) = (endpoint.rank().index(), endpoint.node(8)?);
        assert_eq!(
            Vec::from_iter(node.group().members().iter().map(|it| it.0)),
            [&[0, 1][..], &[2], &[3, 4]][[0, 0, 1, 2, 2][rank]]
        );
        node.segment().fetch_add(0, 1u64 << rank)?;
        node.group().barrier()?;
        assert_eq!(node.segment().load::<u64>(0)?, [0b11, 0b11, 0b100, 0b11000, 0b11000][rank]);
        assert_eq!(endpoint.driver(1)? == Driver::Shm, rank < 2);
        (0..200).try_for_each(|_| endpoint.world().barrier())?;
        // Only the first member of each network sends across.
        let across = if rank < 3 { 3..5 } else { 0..3 };
        let sent: u64 =
            across.map(|peer| endpoint.lanes(peer).unwrap().unwrap().packets_sent).sum();
        assert_eq!(sent >= 200, rank == 0 || rank == 3, "{sent}");
        endpoint.world().barrier()
    });
    let Some(rsh) = among_hosts(ONE_GATEWAY) else { return };
    let file =
        cluster_file(ONE_GATEWAY, "udp/udp", "[[node]]\nname = 'pair'\nmachines = ['b2', 'b1']");
    job_on(file, &rsh, "-n 5").succeed();
}

#[test]
fn losing_one_of_two_gateways_under_load_loses_repeats_and_reorders_nothing() {
    as_rank(|endpoint| {
        let (mut rounds_since, world) = (0, endpoint.world());
        for round in 0.. {
            all_to_all(endpoint, 6, 1 << 19)?;
            if round == 1 && endpoint.rank() == Rank(0) {
                println!("loaded");
            }
            let mut is_lost = [u32::from(std::fs::exists("/run/lost")?)];
            world.broadcast(0, &mut is_lost)?;
            rounds_since += is_lost[0];
            if rounds_since == 4 {
                break;
            }
        }
        assert!(endpoint.try_probe(unisono::Any, unisono::Any)?.is_none());
        Ok(())
    });
    let Some(rsh) = among_hosts(TWO_GATEWAYS) else { return };
    for (drivers, victim, is_killed) in [
        ("xdp/tcp", "g1", true),
        ("auto/auto", "g2", true),
        ("xdp/tcp", "g2", false),
        ("auto/auto", "g1", false),
    ] {
        let before = bytes_received(victim, "eth1");
        let mut job = job_on(cluster_file(TWO_GATEWAYS, drivers, ""), &rsh, "-n 4");
        job.next_line("loaded");
        assert!(bytes_received(victim, "eth1") > before + 50_000, "{victim} had no load");
        match is_killed {
            true => send(agent_on(victim), Signal::KILL),
            false => drop(shell(&format!("ip -n {victim} link set eth1 down"))),
        }
        shell("touch /run/lost");
        job.end().expect(0, if is_killed { "lost the gateway" } else { "" });
        shell(&format!("rm /run/lost; ip -n {victim} link set eth1 up"));
    }
}

#[test]
fn a_stopped_receiver_neither_swells_the_gateway_nor_stalls_others() {
    const FLOOD: usize = 32 << 20;
    as_rank(|endpoint| {
        match endpoint.rank().0 {
            0 => endpoint.send(2, 0, &vec![7u8; FLOOD])?,
            2 => {
                println!("pid {}", std::process::id());
                [1, 3]
                    .into_iter()
                    .try_for_each(|rank| endpoint.ssend(rank, 0, &[std::process::id()]))?;
                let received =
                    || std::fs::read_to_string("/sys/class/net/eth1/statistics/rx_bytes");
                let received = || received().unwrap().trim().parse::<u64>().unwrap();
                let (before, receive) = (received(), endpoint.irecv(0, 0, vec![0u8; FLOOD])?);
                while received() < before + (1 << 20) {
                    endpoint.progress();
                }
                send(rustix::process::getpid(), Signal::STOP);
                assert!(endpoint.wait(receive)?.1 == vec![7u8; FLOOD]);
            }
            rank => {
                let receiver = Pid::from_raw(endpoint.recv_vec::<i32>(2, 0)?.1[0]).unwrap();
                eventually(|| state_of(receiver).unwrap().0 == 'T');
                for round in 0..100 {
                    let sent = endpoint.isend(rank ^ 2, 1, payload(round, 50_000))?;
                    assert!(endpoint.recv_vec::<u8>(rank ^ 2, 1)?.1 == payload(round, 50_000));
                    endpoint.wait(sent)?;
                }
                println!("others done");
            }
        }
        Ok(())
    });
    let Some(rsh) = among_hosts(ONE_GATEWAY) else { return };
    for drivers in ["udp/tcp", "tcp/tcp"] {
        let mut job =
            job_on(cluster_file(ONE_GATEWAY, drivers, ""), &rsh, "-n 4 --host-timeout-s 2");
        let receiver = job.next_pid();
        (0..2).for_each(|_| drop(job.next_line("others done")));
        // Past the timeout: a rank that is only stopped is not lost, though a gateway lies between.
        std::thread::sleep(Duration::from_millis(if drivers == "tcp/tcp" { 2500 } else { 0 }));
        assert_eq!(state_of(receiver).unwrap().0, 'T');
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", agent_on("g").as_raw_pid()))
                .unwrap();
        assert!(kib_in(&status, "RssAnon:") < 6 << 10, "{status}");
        send(receiver, Signal::CONT);
        job.succeed();
    }
}

#[test]
fn a_rank_that_no_gateway_reaches_any_more_is_an_error_that_names_them() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 1, 100)?;
        endpoint.world().barrier()?;
        println!("ready");
        let error = endpoint.recv(1 - endpoint.rank().0, 9, &mut [0u8]).unwrap_err();
        assert!(matches!(error, Error::PeerGone { .. }));
        Err(error)
    });
    let Some(rsh) = among_hosts("a,g/g,b") else { return };
    let mut job = job_on(cluster_file("a,g/g,b", "auto/auto", ""), &rsh, "-n 2 --host-timeout-s 2");
    (0..2).for_each(|_| drop(job.next_line("ready")));
    send(agent_on("g"), Signal::KILL);
    job.end().expect(1, "(through g) has not answered for 2 s");
}

#[test]
fn control_traffic_keeps_to_its_network_and_messages_keep_off_it() {
    as_rank(|endpoint| all_to_all(endpoint, 50, 1 << 20));
    let Some(rsh) = among_hosts("a,b/a,g/g,b") else { return };
    std::fs::write("/run/logins", format!("#!/bin/sh\necho $1 >> /run/names\nexec {rsh} \"$@\""))
        .unwrap();
    shell("chmod +x /run/logins");
    let slow = "[[network]]\nname = 'slow'\ncontrol = true\ninterface = 'eth0'\nsuffix = '-0'\nmachines = ['a', 'b']";
    job_on(cluster_file("a,g/g,b", "auto/auto", slow), "/run/logins", "-n 2").succeed();
    assert_eq!(shell("sort /run/names"), "a-0\nb-0\ng\n");
    assert!(bytes_received("b", "eth0") < 5_000 && bytes_received("b", "eth2") > 1 << 20);
}

#[test]
fn a_machine_that_takes_no_login_from_here_is_reached_through_its_gateway() {
    as_rank(|endpoint| all_to_all(endpoint, 3, 1000));
    let Some(rsh) = among_hosts("a,g/g,b") else { return };
    let routed = format!("#!/bin/sh\n[ $(hostname)$1 != ab ] || exit 255\nexec {rsh} \"$@\"");
    std::fs::write("/run/routed", routed).unwrap();
    shell("chmod +x /run/routed");
    let job = job_on(cluster_file("a,g/g,b", "udp/udp", ""), "/run/routed", "-n 2");
    job.end().expect(0, "logging in to b through g");
}

#[test]
fn a_fault_in_the_cluster_file_is_named_before_anything_starts() {
    let directory = tempfile::tempdir().unwrap();
    let (file, mark) = (directory.path().join("site.toml"), directory.path().join("started"));
    let networks = "[[network]]\nname = 'east'\nmachines = ['a']\n[[network]]\nname = 'west'\nmachines = ['b']\n";
    for (text, flags, message) in [
        (networks.to_owned(), "", "site.toml: line 5: the network \"west\" cannot be reached"),
        (
            networks.replace("['b']", "['a']"),
            "--hosts c",
            "--hosts names \"c\", which is no machine",
        ),
    ] {
        std::fs::write(&file, text).unwrap();
        let mut command = launcher(&format!("-n 2 --cluster {} {flags}", file.display()));
        command.arg("--rsh").arg(format!("sh -c 'touch {}'", mark.display()));
        Job::start(command.arg("true")).end().expect(255, message);
        assert!(!mark.exists());
    }
}
