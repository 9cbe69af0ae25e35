//! Several lanes to one peer: which is chosen, and what happens when one, or all, fail.

use crate::hosts::{among_hosts, shell};
use crate::network::{across, drop_on_bridge};
use crate::*;
use std::io::Write;
use unisono::{Any, Driver, Error};

fn other(endpoint: &Endpoint) -> Rank {
    Rank(1 - endpoint.rank().0)
}

/// The bytes sent to each of the other rank's addresses by TCP.
fn streamed(endpoint: &Endpoint) -> std::collections::BTreeMap<String, u64> {
    let mut sums = std::collections::BTreeMap::new();
    for (ip, bytes) in endpoint.lanes(other(endpoint)).unwrap().unwrap().streams {
        *sums.entry(ip.to_string()).or_default() += bytes;
    }
    sums
}

/// Both ranks send `rounds` long messages with short ones in between, and check them.
fn exchange(endpoint: &Endpoint, rounds: u64) -> Result<()> {
    let long = payload(1, 3 << 20);
    for round in 0..rounds {
        let lens = [8, long.len() - round as usize, 100, 200_000, 0, 7000];
        endpoint.scope(|scope| {
            lens.iter()
                .try_for_each(|&len| scope.isend(other(endpoint), round, &long[..len]).map(drop))?;
            for len in lens {
                assert!(endpoint.recv_vec::<u8>(other(endpoint), round)?.1 == long[..len]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Also narrows both links alike, so that neither is enough alone.
fn add_second_link() {
    shell(
        "ip -n h1 link add eth1 type veth peer name eth1 netns h2
        for i in 1 2; do
            ip -n h$i address add 198.18.1.$i/24 dev eth1
            ip -n h$i link set eth1 up
            for link in eth0 eth1; do tc -n h$i qdisc add dev $link root tbf rate 400mbit burst 128k limit 4m; done
        done",
    );
}

fn run_pair(rsh: &str, flags: &str) -> Ended {
    Job::of_this_test(&format!("-n 2 {flags} {}", across(rsh, 2))).end()
}

#[test]
fn bulk_takes_tcp_and_all_arrives_while_the_bridge_drops_packets() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 100, 1 << 19)?;
        exchange(endpoint, 8)?;
        assert!(streamed(endpoint).values().sum::<u64>() > 20 << 20);
        println!("short by {}", endpoint.driver(other(endpoint))?);
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    drop_on_bridge("meta l4proto { tcp, udp } numgen random mod 100 < 2 drop");
    for (flags, driver) in
        [("", "xdp"), ("--io sockets --seal off", "xdp"), ("--driver tcp", "tcp")]
    {
        assert!(run_pair(&rsh, flags).expect(0, "").out.contains(&format!("short by {driver}")));
    }
}

#[test]
fn bulk_stripes_over_two_links_and_survives_the_loss_of_either() {
    as_rank(|endpoint| {
        exchange(endpoint, 5)?;
        let links = streamed(endpoint);
        assert!(links.len() == 2 && links.values().all(|&bytes| bytes > 2 << 20), "{links:?}");
        let cut = std::env::var("CUT").unwrap();
        let is_cutter = endpoint.rank() == Rank(0);
        std::thread::scope(|threads| {
            threads.spawn(|| is_cutter.then(|| shell(&format!("ip -n h2 link set {cut} down"))));
            exchange(endpoint, 5)
        })?;
        exchange(endpoint, 2)
    });
    let Some(rsh) = among_hosts("pair") else { return };
    add_second_link();
    for (cut, driver) in [("eth0", "auto"), ("eth1", "tcp")] {
        run_pair(&rsh, &format!("-x CUT={cut} --driver {driver}")).expect(0, "");
        shell(&format!("ip -n h2 link set {cut} up; ip -n h1 neighbour flush all"));
    }
}

#[test]
fn the_side_that_was_called_fails_over_too_and_back_again() {
    as_rank(|endpoint| {
        let long = payload(1, 2 << 20);
        if endpoint.rank() == Rank(0) {
            (0..5).try_for_each(|_| endpoint.send(1, 0, &long))?;
            (0..30).for_each(|_| assert!(endpoint.recv_vec::<u8>(1, 0).unwrap().1 == long));
            return Ok(());
        }
        (0..5).try_for_each(|_| endpoint.recv_vec::<u8>(0, 0).map(drop))?;
        for (up, down) in [("eth0", "eth1"), ("eth1", "eth0"), ("eth0", "eth1")] {
            shell(&format!(
                "ip -n h1 link set {up} up; ip -n h1 link set {down} down; ip neighbour flush all"
            ));
            (0..10).try_for_each(|_| endpoint.send(0, 0, &long))?;
        }
        Ok(())
    });
    let Some(rsh) = among_hosts("pair") else { return };
    add_second_link();
    run_pair(&rsh, "--seal off").expect(0, "");
}

#[test]
fn a_firewall_on_one_protocol_means_the_other_or_an_error() {
    as_rank(|endpoint| {
        exchange(endpoint, 2)?;
        let has_streams = !streamed(endpoint).is_empty();
        println!("by {} {has_streams}", endpoint.driver(other(endpoint))?);
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    drop_on_bridge("meta l4proto udp drop");
    assert!(run_pair(&rsh, "").expect(0, "").out.contains("by tcp true"));
    run_pair(&rsh, "--driver udp --host-timeout-s 2")
        .expect(1, "it runs, but has taken nothing by UDP");
    drop_on_bridge("meta l4proto tcp drop");
    assert!(run_pair(&rsh, "").expect(0, "").out.contains("by xdp false"));
    run_pair(&rsh, "--driver tcp --host-timeout-s 2").expect(1, "has not answered for 2 s");
    // Short packets pass, as when a switch has a smaller MTU than the hosts.
    drop_on_bridge("meta length > 1000 drop");
    for driver in ["auto", "tcp"] {
        run_pair(&rsh, &format!("--driver {driver} --host-timeout-s 2"))
            .expect(1, "check the firewalls and the MTU");
    }
    drop_on_bridge("meta l4proto { tcp, udp } th dport != 7000-7001 th sport != 7000-7001 drop");
    assert!(run_pair(&rsh, "--ports 7000-7001").expect(0, "").out.contains("by xdp true"));
    let crowded = Job::of_this_test(&format!("-n 6 --ports 7000-7001 {}", across(&rsh, 2)));
    crowded.end().expect(1, "no port from 7000 to 7001 is free");
}

#[test]
fn an_address_that_leads_nowhere_or_elsewhere_misleads_nobody() {
    as_rank(|endpoint| {
        exchange(endpoint, 3)?;
        let real = format!("198.18.0.{}", other(endpoint).0 + 1);
        assert_eq!(endpoint.lanes(other(endpoint))?.unwrap().address.unwrap().to_string(), real);
        assert!(streamed(endpoint).into_keys().eq([real]));
        Ok(())
    });
    let Some(rsh) = among_hosts("pair") else { return };
    // Each host has a container network of its own, and h1's holds h2's address there.
    shell(
        "ip netns add container
        ip -n h1 link add docker0 type veth peer name eth0 netns container
        ip -n container address add 198.19.9.2/24 dev eth0
        ip -n container link set eth0 up
        ip -n h2 link add docker0 type veth peer name idle
        ip -n h2 link set idle up
        for i in 1 2; do
            ip -n h$i address add 198.19.9.$i/24 dev docker0
            ip -n h$i link set docker0 up
        done",
    );
    run_pair(&rsh, "--interface docker0,eth0").expect(0, "");
}

#[test]
fn every_kind_of_interface_works_or_falls_back_with_the_reason() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 30, 1 << 18)?;
        let by_xdp = endpoint.net_counters().received_by_xdp > 0;
        println!("by {} {by_xdp}", endpoint.driver(other(endpoint))?);
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    let on_both = |commands: &str| shell(&format!("for i in 1 2; do {commands}; done"));
    let expect = |flags: &str, way: &str, notice: &str| {
        let ended = run_pair(&rsh, flags).expect(0, notice);
        assert!(ended.out.contains(way), "{flags}: {ended:?}");
    };
    for (mtu, way) in
        [(9000, "by xdp true"), (576, "by xdp true"), (300, "by udp"), (1500, "by xdp true")]
    {
        on_both(&format!(
            "ip -n h$i link set eth0 mtu {mtu}; ip -n switch link set port$i mtu {mtu}"
        ));
        expect(if mtu == 300 { "" } else { "--driver xdp" }, way, "");
    }
    // A stacked device, as VLANs and bonds are. Unlike theirs, its parent would answer ARP for
    // it, and so draw its packets past the XDP program.
    on_both(
        "ip netns exec h$i sh -c 'echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore'
        ip -n h$i link add stacked link eth0 up type macvlan
        ip -n h$i address add 198.19.0.$i/24 dev stacked",
    );
    expect("--interface stacked", "by xdp true", "");
    on_both(
        "ip netns exec switch sh -c 'echo 1 > /proc/sys/net/ipv6/conf/all/forwarding'
        ip -n h$i link delete stacked
        ip -n h$i address flush eth0 scope global
        ip -n switch link set port$i nomaster
        ip -n switch address add 2001:db8:$i::1/64 dev port$i nodad noprefixroute
        ip -n switch route add 2001:db8:$i::/64 dev port$i mtu lock 1280
        ip -n h$i address add 2001:db8:$i::2/64 dev eth0 nodad
        ip -n h$i route add default via 2001:db8:$i::1",
    );
    expect("--driver xdp", "by xdp true", "");
    expect("--driver udp", "by udp false", "");
    expect("--driver tcp", "by tcp false", "");
}

#[test]
fn a_partition_heals_with_nothing_lost_and_a_host_gone_for_good_is_named() {
    as_rank(|endpoint| {
        exchange(endpoint, 1)?;
        let is_first = endpoint.rank() == Rank(0);
        if is_first {
            drop_on_bridge("meta l4proto { tcp, udp } drop");
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_secs(2));
                drop_on_bridge("accept");
            });
        }
        exchange(endpoint, 4)?;
        all_to_all(endpoint, 1, 8)?;
        if !is_first {
            std::thread::sleep(JOB_TIME_LIMIT);
        }
        drop_on_bridge("drop");
        // Only waiting, with nothing in flight, must be enough to learn of it.
        let error = endpoint.recv::<u8>(Any, 99, &mut []).unwrap_err();
        assert!(matches!(error, Error::PeerGone { rank, .. } if rank == other(endpoint)));
        Err(error)
    });
    let Some(rsh) = among_hosts("2") else { return };
    run_pair(&rsh, "--host-timeout-s 5")
        .expect(1, "rank 1 is gone: its host h2 has not answered for 5 s");
}

#[test]
fn a_stopped_rank_on_another_host_outlasts_the_host_timeout() {
    as_rank(|endpoint| {
        exchange(endpoint, 1)?;
        if endpoint.rank() == Rank(1) {
            println!("pid {}", std::process::id());
            send(rustix::process::getpid(), Signal::STOP);
        }
        exchange(endpoint, 3)
    });
    let Some(rsh) = among_hosts("pair") else { return };
    let start = |driver| {
        Job::of_this_test(&format!("-n 2 --host-timeout-s 2 --driver {driver} {}", across(&rsh, 2)))
    };
    let mut jobs = ["auto", "udp", "tcp"].map(start);
    let stopped = jobs.each_mut().map(Job::next_pid);
    std::thread::sleep(Duration::from_secs(5));
    stopped.into_iter().for_each(|pid| send(pid, Signal::CONT));
    jobs.into_iter().for_each(|job| drop(job.succeed()));
}

#[test]
fn strangers_on_the_tcp_port_are_turned_away_and_harm_nothing() {
    as_rank(|endpoint| {
        if endpoint.rank() == Rank(1) {
            println!("ready");
            eventually(|| endpoint.net_counters().connections_refused >= 150);
        }
        exchange(endpoint, 2)?;
        assert_eq!(endpoint.driver(other(endpoint))?, Driver::Tcp);
        Ok(())
    });
    let Some(rsh) = among_hosts("pair") else { return };
    let mut job = Job::of_this_test(&format!("-n 2 --driver tcp --ports 7000 {}", across(&rsh, 2)));
    job.next_line("ready");
    // The last three hundred never finish their hello.
    let call = |seed| {
        let mut stranger = std::net::TcpStream::connect("198.18.0.2:7000").ok()?;
        stranger.write_all(&payload(seed, if seed < 120 { 48 + seed as usize } else { 7 })).ok()?;
        Some(stranger)
    };
    let _held: Vec<_> = (0..420).map(call).collect();
    job.succeed();
}

#[test]
fn thirty_two_hosts_exchange_all_to_all_and_an_incast_does_not_collapse() {
    const INCAST_BYTES: usize = 1 << 20;
    as_rank(|endpoint| {
        all_to_all(endpoint, 4, 1 << 17)?;
        let message = |rank: Rank| payload(rank.0.into(), INCAST_BYTES);
        if endpoint.rank() != Rank(0) {
            return endpoint.send(0, 100, &message(endpoint.rank()));
        }
        let post = |rank| endpoint.irecv(rank, 100, vec![0u8; INCAST_BYTES]).unwrap();
        let posted: Vec<_> = endpoint.ranks().skip(1).map(post).collect();
        assert!(
            endpoint
                .wait_all(posted)?
                .iter()
                .all(|(status, bytes)| *bytes == message(status.source))
        );
        Ok(())
    });
    let Some(rsh) = among_hosts("32") else { return };
    // A shallow queue before the receiver, which thirty-one first windows overflow many times.
    shell("tc -n switch qdisc add dev port1 root tbf rate 500mbit burst 64k limit 256k");
    let offered = || -> usize {
        let stats = shell("tc -n switch -s qdisc show dev port1 | awk '/Sent/ { print $4 + $7 }'");
        stats.trim().parse().unwrap()
    };
    for driver in ["auto", "xdp"] {
        let before = offered();
        Job::of_this_test(&format!("-n 32 --driver {driver} {}", across(&rsh, 32))).succeed();
        // A collapse sends each packet many times.
        let (packets, needed) = (offered() - before, 31 * INCAST_BYTES / 1384);
        assert!((needed / 2..2 * needed).contains(&packets), "{driver}: {packets} for {needed}");
    }
}
