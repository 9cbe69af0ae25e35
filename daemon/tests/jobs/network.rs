use crate::hosts::{among_hosts, shell};
use crate::*;
use unisono::Driver;

pub fn across(rsh: &str, hosts: u32) -> String {
    let names: Vec<_> = (1..=hosts).map(|number| format!("h{number}")).collect();
    format!("--hosts {} --rsh {rsh}", names.join(","))
}

/// XDP runs before a host's own rules, so packets are dropped on the bridge.
pub fn drop_on_bridge(rule: &str) {
    let table = format!(
        "table bridge faults {{ chain forward {{ type filter hook forward priority 0; {rule}; }}; }}"
    );
    shell(&format!("ip netns exec switch nft 'flush ruleset; {table}'"));
}

/// All but the first, which may come before the queue is open.
fn assert_all_by_xdp(endpoint: &Endpoint) {
    let counters = endpoint.net_counters();
    assert!(
        counters.packets.packets_received > 0
            && counters.received_by_xdp >= counters.packets.packets_received * 9 / 10,
        "{counters:?}"
    );
}

#[test]
fn messages_arrive_once_and_in_order_while_the_bridge_drops_packets() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 300, 1 << 19)?;
        assert_all_by_xdp(endpoint);
        assert!(endpoint.net_counters().packets.retransmits > 10);
        Ok(())
    });
    let Some(rsh) = among_hosts("3") else { return };
    for (percent, seal) in [(20, "on"), (3, "off")] {
        drop_on_bridge(&format!("ip protocol udp numgen random mod 100 < {percent} drop"));
        Job::of_this_test(&format!("-n 3 --driver xdp --seal {seal} {}", across(&rsh, 3)))
            .succeed();
    }
}

#[test]
fn a_sender_that_sleeps_right_after_sending_still_repairs_losses() {
    as_rank(|endpoint| {
        if endpoint.rank() == Rank(1) {
            (0..100)
                .for_each(|number| assert_eq!(endpoint.recv_vec::<u32>(0, 0).unwrap().1, [number]));
            assert!(endpoint.recv_vec::<u8>(0, 1)?.1 == payload(0, 1 << 20));
            println!("received");
            return Ok(());
        }
        drop(endpoint.isend(1, 1, payload(0, 1 << 20))?);
        (0..100u32).try_for_each(|number| endpoint.send(1, 0, &[number]))?;
        println!("sent");
        std::thread::sleep(JOB_TIME_LIMIT);
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    drop_on_bridge("ip protocol udp drop");
    let mut job = Job::of_this_test(&format!("-n 2 --driver xdp {}", across(&rsh, 2)));
    job.next_line("sent");
    drop_on_bridge("ip protocol udp numgen random mod 100 < 10 drop");
    job.next_line("received");
    job.signal(Signal::TERM);
    job.end().expect(143, "rank 0");
}

#[test]
fn a_rank_killed_on_another_host_is_named_within_a_second() {
    as_rank(failures::talk_until_rank_1_dies);
    let Some(rsh) = among_hosts("4") else { return };
    failures::kill_rank_1(&format!("--driver xdp {}", across(&rsh, 4)));
}

#[test]
fn sigkill_leaves_no_file_process_or_program_and_a_restart_works_at_once() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 5, 1 << 20)?;
        println!("pid {}", std::process::id());
        (0..100_000).try_for_each(|_| all_to_all(endpoint, 5, 1 << 20))
    });
    let Some(rsh) = among_hosts("pair") else { return };
    // Private, so that other tests' files do not count.
    shell("mount -t tmpfs tmpfs /dev/shm; mkdir /run/tmp /run/cwd");
    std::env::set_current_dir("/run/cwd").unwrap();
    let traces = || {
        shell(
            "find /dev/shm /run; ip -n h1 link; ip -n h2 link; grep -c unisono /proc/net/unix || true",
        )
    };
    let before = traces();
    for round in 0..9 {
        let mut command =
            launcher(&format!("-n 2 --driver xdp -x TMPDIR=/run/tmp {}", across(&rsh, 2)));
        let mut job = Job::start(command.args(hosts::this_test()));
        let ranks = [job.next_pid(), job.next_pid()];
        let agents = ranks.map(|rank| state_of(rank).unwrap().1);
        assert_eq!(traces().matches("xdpgeneric").count(), 2);
        send([ranks[0], agents[1], Pid::from_child(&job.launcher)][round % 3], Signal::KILL);
        assert_ne!(job.end().status, Some(0));
        eventually(|| {
            ranks.iter().chain(&agents).all(|&pid| state_of(pid).is_none()) && traces() == before
        });
    }
}

#[test]
fn ranks_without_a_queue_use_udp_and_say_why() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 30, 1 << 20)?;
        let drivers: Vec<_> =
            endpoint.ranks().map(|rank| endpoint.driver(rank).unwrap().to_string()).collect();
        println!("{} {}", endpoint.rank(), drivers.join(" "));
        // A peer that has left has no driver.
        all_to_all(endpoint, 1, 8)
    });
    let Some(rsh) = among_hosts("pair") else { return };
    let ended = Job::of_this_test(&format!("-n 4 {}", across(&rsh, 2))).succeed();
    assert_eq!(ended.err.matches("using udp, not xdp: eth0: it has no queue left").count(), 1);
    for line in ["shm shm xdp xdp", "shm shm udp udp", "xdp xdp shm shm", "udp udp shm shm"] {
        assert!(ended.out.contains(line), "{}", ended.out);
    }
    let unprivileged = |flags: &str| {
        let mut command =
            launcher(&format!("-n 2 {flags} {} setpriv --bounding-set -all", across(&rsh, 2)));
        Job::start(command.args(hosts::this_test())).end()
    };
    assert!(
        unprivileged("")
            .expect(0, "no `unisono daemon` is there to lend one")
            .out
            .contains("0 shm udp")
    );
    unprivileged("--driver xdp").expect(1, "cannot use the xdp driver");
    unprivileged("--driver shm").expect(1, "the shm driver cannot reach ranks");
    unprivileged("--interface eth9").expect(1, "no interface \"eth9\" is up");
}

#[test]
fn xdp_crosses_a_router_with_a_narrower_hop_and_ignores_a_shared_bridge_address() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 30, 1 << 18)?;
        assert_eq!(endpoint.driver(1 - endpoint.rank().0)?, Driver::Xdp);
        let counters = endpoint.net_counters();
        // Whole packets come by AF_XDP, and fragmented ones through the socket.
        assert!(
            (1..counters.packets.packets_received).contains(&counters.received_by_xdp),
            "{counters:?}"
        );
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    shell(
        "ip netns exec switch sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
        for i in 1 2; do
            ip -n h$i address flush eth0
            ip -n h$i address add 198.19.$i.2/24 dev eth0
            ip -n h$i route add default via 198.19.$i.1
            ip -n h$i link add docker0 up type bridge
            ip -n h$i address add 198.19.9.1/24 dev docker0
            ip -n switch link set port$i nomaster
            ip -n switch address add 198.19.$i.1/24 dev port$i noprefixroute
            ip -n switch route add 198.19.$i.0/24 dev port$i mtu lock 1000
        done",
    );
    Job::of_this_test(&format!("-n 2 --driver xdp {}", across(&rsh, 2))).succeed();
}

#[test]
fn a_peer_whose_ethernet_address_changes_is_found_again() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 10, 1000)?;
        if endpoint.rank() == Rank(1) {
            drop_on_bridge("ip daddr 198.18.0.2 ether daddr != 02:00:00:00:00:99 drop");
            // The announcement is what a failover would send.
            shell(
                "echo 1 > /proc/sys/net/ipv4/conf/eth0/arp_notify; ip link set eth0 address 02:00:00:00:00:99",
            );
        }
        (0..10).try_for_each(|_| all_to_all(endpoint, 10, 1000))
    });
    let Some(rsh) = among_hosts("2") else { return };
    Job::of_this_test(&format!("-n 2 --driver xdp {}", across(&rsh, 2))).succeed();
}

#[test]
fn garbage_on_the_wire_is_counted_and_harms_nothing() {
    as_rank(|endpoint| {
        if endpoint.rank() == Rank(1) {
            println!("port {}", shell("ss -Hlun | awk '{ sub(/.*:/, \"\", $4); print $4 }'"));
            eventually(|| {
                let packets = endpoint.net_counters().packets;
                packets.malformed + packets.foreign == 200
            });
        }
        all_to_all(endpoint, 10, 1 << 18)
    });
    let Some(rsh) = among_hosts("pair") else { return };
    let mut job = Job::of_this_test(&format!("-n 2 --driver xdp {}", across(&rsh, 2)));
    let target = format!("198.18.0.2:{}", job.next_line("port"));
    let socket = std::net::UdpSocket::bind("198.18.0.1:0").unwrap();
    for seed in 0..200 {
        socket.send_to(&payload(seed, seed as usize * 15), &target).unwrap();
    }
    job.succeed();
}
