//! Groups on real hosts, while packets, modules and members are lost.

use crate::hosts::{among_hosts, shell};
use crate::network::{across, drop_on_bridge};
use crate::nodes::{Daemon, KEY};
use crate::*;
use unisono::group::{Call, Op};
use unisono::{Error, Group};

/// A sum that shows any member counted twice or not at all, and now and then a long one.
fn checked_sum(group: &Group<'_>, round: u64) -> Result<()> {
    let len = if round % 50 == 49 { 100_000 } else { 1 + round as usize % 3 };
    let part = |member: u32| (round + 1) << (8 * member);
    let (mut first, mut second) = (vec![part(group.rank().0); len], [1u8]);
    let pending = group.start(Call::allreduce_in_place(Op::Sum, &mut first));
    group.allreduce_in_place(Op::Sum, &mut second)?;
    pending.wait()?;
    let total = (0..group.size()).map(part).fold(0, u64::wrapping_add);
    assert!(first.iter().all(|&sum| sum == total) && u32::from(second[0]) == group.size());
    Ok(())
}

#[test]
fn each_contribution_counts_once_on_every_driver_while_the_bridge_drops_packets() {
    as_rank(|endpoint| {
        let world = endpoint.world();
        (0..300).try_for_each(|round| checked_sum(&world, round))?;
        let paths = world.report().paths;
        assert_eq!((paths.module, paths.hosts), (594, 6));
        let mut sum = [1.0 / f32::from(3 + world.rank().0 as u8); 5000];
        world.allreduce_in_place(Op::Sum, &mut sum[..1])?;
        world.allreduce_in_place(Op::Sum, &mut sum[1..])?;
        let expected = ((1.0 / 3.0 + 1.0 / 4.0) + (1.0 / 5.0 + 1.0 / 6.0)) + 1.0f32 / 7.0;
        assert_eq!(sum, [expected; 5000]);
        Ok(())
    });
    let Some(rsh) = among_hosts("5") else { return };
    for (driver, hosts, percent) in [("auto", 3, 2), ("xdp", 5, 5), ("udp", 4, 5), ("tcp", 3, 0)] {
        drop_on_bridge(&format!("ip protocol udp numgen random mod 100 < {percent} drop"));
        Job::of_this_test(&format!("-n 5 --driver {driver} {}", across(&rsh, hosts))).succeed();
    }
}

#[test]
fn a_standby_takes_over_from_a_killed_daemons_module_and_then_a_member_does() {
    as_rank(|endpoint| {
        let (world, mut told) = (endpoint.world(), None);
        for round in 0..1_000_000 {
            checked_sum(&world, round)?;
            let report = world.report();
            if world.rank() == Rank(3) && told.replace(report.takeovers) != Some(report.takeovers) {
                println!("epoch {}", report.takeovers);
            }
            if world.count(report.paths.module < 100)? == 0 {
                assert!(report.takeovers == 2 && report.paths.daemon > 0);
                return Ok(());
            }
        }
        panic!("the modules were never killed");
    });
    let Some(rsh) = among_hosts("3") else { return };
    let mut daemons = [1, 2, 3].map(|host| Daemon::start(Some(host), "module-core = 0", KEY));
    // Each rank finds its own host's socket by that host's name.
    (1..).zip(&daemons).for_each(|(host, it)| {
        std::os::unix::fs::symlink(&it.socket, format!("/run/h{host}.sock")).unwrap()
    });
    let wrapper = ["sh", "-c", r#"UNISONO_DAEMON=/run/$(hostname).sock exec "$@""#, "sh"];
    drop_on_bridge("ip protocol udp numgen random mod 100 < 2 drop");
    let mut job = Job::start(
        launcher(&format!("-n 4 {}", across(&rsh, 3))).args(wrapper).args(hosts::this_test()),
    );
    for (epoch, daemon) in daemons[..2].iter_mut().enumerate() {
        assert_eq!(job.next_line("epoch"), epoch.to_string());
        daemon.kill();
    }
    job.succeed();
}

/// Sums until a member is lost, and then goes on with the rest. Says what came of that.
fn outlive_a_loss(endpoint: &mut Endpoint) -> Result<()> {
    let world = endpoint.world();
    let failure = (0..10_000_000).try_for_each(|round| {
        if round == 60 {
            println!("pid{} {}", endpoint.rank(), std::process::id());
        }
        checked_sum(&world, round)
    });
    assert!(
        matches!(
            failure,
            Err(Error::PeerGone { .. }
                | Error::Incomplete(_)
                | Error::Disagreement(_)
                | Error::MemberLeft(_))
        ),
        "{failure:?}"
    );
    match world.shrink() {
        Ok(shrunk) => {
            (0..60).try_for_each(|round| checked_sum(&shrunk.group, round))?;
            println!("went on without {:?} from {}", shrunk.lost, shrunk.completed);
        }
        Err(error) => println!("stopped: {error}"),
    }
    Ok(())
}

/// The lines that start with `prefix`, which must all be the same. Returns their number and text.
fn agreed(out: &str, prefix: &str) -> (usize, String) {
    let lines: Vec<_> = out.lines().filter(|line| line.starts_with(prefix)).collect();
    assert!(lines.iter().all(|line| *line == lines[0]), "{out}");
    (lines.len(), lines.first().copied().unwrap_or_default().into())
}

#[test]
fn with_keep_going_the_survivors_of_a_killed_member_shrink_the_group() {
    as_rank(outlive_a_loss);
    let Some(rsh) = among_hosts("3") else { return };
    // On a board; the root module's member; one that hosts no module.
    for (hosts, victim) in [(1, 2), (3, 0), (3, 3)] {
        let mut job = Job::of_this_test(&format!("-n 5 --keep-going {}", across(&rsh, hosts)));
        send(
            Pid::from_raw(job.next_line(&format!("pid{victim}")).parse().unwrap()).unwrap(),
            Signal::KILL,
        );
        let ended = job.end().expect(137, "the others go on");
        let (count, line) = agreed(&ended.out, "went on");
        assert!(count == 4 && line.contains(&format!("without [Rank({victim})]")), "{ended:?}");
    }
}

#[test]
fn only_the_larger_side_of_a_partition_goes_on() {
    as_rank(outlive_a_loss);
    let Some(rsh) = among_hosts("3") else { return };
    let mut job =
        Job::of_this_test(&format!("-n 5 --keep-going --host-timeout-s 2 {}", across(&rsh, 3)));
    job.next_line("pid");
    shell("ip -n switch link set port1 nomaster");
    let ended = job.end().expect(0, "");
    let (count, line) = agreed(&ended.out, "went on");
    assert!(count == 3 && line.contains("without [Rank(0), Rank(1)]"), "{ended:?}");
    assert_eq!(ended.out.matches("which is no majority").count(), 2, "{ended:?}");
}

#[test]
fn the_status_shows_a_groups_paths_and_whom_it_waits_for() {
    as_rank(|endpoint| {
        (0..3).try_for_each(|_| endpoint.world().barrier())?;
        if endpoint.rank() == Rank(1) {
            println!("busy");
            std::thread::sleep(JOB_TIME_LIMIT);
        }
        endpoint.world().barrier()
    });
    let Some(_) = among_hosts("1") else { return };
    let mut job = Job::of_this_test("-n 3");
    job.next_line("busy");
    eventually(|| {
        let shown =
            Job::start(Command::new(LAUNCHER).args(["status", "--daemon", "off"])).succeed().out;
        shown.matches("for rank 1 in barrier (group 0)").count() == 2 && shown.contains("board:3")
    });
    job.signal(Signal::TERM);
    job.end();
}
