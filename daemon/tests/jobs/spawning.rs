//! Processes that a rank starts, and that join its job.

use crate::clusters::cluster_file;
use crate::hosts::among_hosts;
use crate::*;
use unisono::{Any, Error, Spawn};

fn this_program_on(node: &str) -> Spawn {
    let words = Vec::from_iter(std::env::args_os());
    Spawn::new(node, &words[0]).args(&words[1..])
}

/// Answers each rank of the job with its own machine's name and a long message.
fn serve_as_guest(endpoint: &Endpoint) -> Result<()> {
    assert_eq!(endpoint.world().members(), [endpoint.rank()]);
    for _ in endpoint.ranks() {
        let (status, asked) = endpoint.recv_vec::<u8>(Any, 1)?;
        endpoint.send(status.source, 2, endpoint.location(endpoint.rank())?.machine.as_bytes())?;
        endpoint.send(status.source, 3, &asked)?;
    }
    Ok(())
}

/// Has rank 0 start a guest on `node`, which every rank then talks to. Returns its rank and machine.
fn visit_by_guest(endpoint: &Endpoint, node: &str) -> Result<(u32, String)> {
    let mut guest =
        [if endpoint.rank() == Rank(0) { this_program_on(node).start(endpoint)?.0 } else { 0 }];
    endpoint.world().broadcast(0, &mut guest)?;
    endpoint.send(guest[0], 1, &payload(1, 1 << 20))?;
    let machine = String::from_utf8(endpoint.recv_vec(guest[0], 2)?.1).unwrap();
    assert!(endpoint.recv_vec::<u8>(guest[0], 3)?.1 == payload(1, 1 << 20));
    assert_eq!(endpoint.location(guest[0])?.machine, machine);
    assert!(matches!(endpoint.recv(guest[0], 4, &mut [0u8]), Err(Error::PeerGone { .. })));
    Ok((guest[0], machine))
}

#[test]
fn a_spawned_process_joins_the_job_under_a_new_rank() {
    as_rank(|endpoint| {
        if let Some(parent) = endpoint.parent() {
            assert_eq!(parent, Rank(0));
            let refusal =
                unisono::checkpoint::Registry::new().open(endpoint, &mut ()).map(drop).unwrap_err();
            assert!(refusal.to_string().contains("no part in checkpoints"), "{refusal}");
            return serve_as_guest(endpoint);
        }
        let (first, second) =
            (visit_by_guest(endpoint, "localhost")?, visit_by_guest(endpoint, "LocalHost")?);
        assert!(endpoint.size() <= first.0 && first.0 < second.0);
        assert!(matches!(endpoint.send(second.0 + 1, 0, &[0u8]), Err(Error::NoSuchRank { .. })));
        Ok(())
    });
    for flags in ["-n 1", "-n 3", "-n 2 --driver tcp"] {
        Job::of_this_test(flags).succeed();
    }
}

#[test]
fn a_spawn_that_fails_says_why_and_the_job_goes_on() {
    as_rank(|endpoint| {
        let hasty = Duration::from_millis(50);
        for (spawn, expected) in [
            (Spawn::new("mars", "true"), "there is no node or machine \"mars\""),
            (Spawn::new("localhost", "/nowhere"), "did not start: /nowhere"),
            (
                Spawn::new("localhost", "sh").args(["-c", "exit $CODE"]).env("CODE", "3"),
                "exited with status 3 before",
            ),
            (
                Spawn::new("localhost", "sleep").args(["600"]).timeout(hasty),
                "had not joined after 50ms",
            ),
            (
                Spawn::new("localhost", "echo").args(["a".repeat(1 << 17)]),
                "its arguments take over",
            ),
        ] {
            let error = spawn.start(endpoint).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        Ok(())
    });
    Job::of_this_test("-n 2").succeed();
}

#[test]
fn a_process_is_spawned_on_a_node_of_another_cluster_that_had_no_rank() {
    as_rank(|endpoint| {
        if endpoint.parent().is_some() {
            return serve_as_guest(endpoint);
        }
        // The second finds that the first's agent has gone, or is going.
        for (node, machine) in [("far", "b1"), ("b1", "b1"), ("a2", "a2"), ("a1", "a1")] {
            assert_eq!(visit_by_guest(endpoint, node)?.1, machine);
        }
        Ok(())
    });
    const LAYOUT: &str = "a1,a2,g/g,b1";
    let Some(rsh) = among_hosts(LAYOUT) else { return };
    for (drivers, ranks) in [("xdp/tcp", 2), ("auto/auto", 1)] {
        let file = cluster_file(LAYOUT, drivers, "[[node]]\nname = 'far'\nmachines = ['b1']");
        Job::of_this_test(&format!("-n {ranks} --cluster {file} --rsh {rsh}")).succeed();
    }
}

#[test]
fn a_login_that_never_ends_fails_the_spawn_and_does_not_hold_the_job() {
    as_rank(|endpoint| {
        let spawn = Spawn::new("b", "true").timeout(Duration::from_millis(50));
        assert!(spawn.start(endpoint).unwrap_err().to_string().contains("had not joined"));
        Ok(())
    });
    let Some(rsh) = among_hosts("a,b") else { return };
    std::fs::write("/run/site.toml", "[[network]]\nname = 'all'\nmachines = ['a', 'b']").unwrap();
    std::fs::write("/run/stuck", format!("[ $1 = a ] || exec sleep 1000\nexec {rsh} \"$@\""))
        .unwrap();
    let mut command = launcher("-n 1 --cluster /run/site.toml --host-timeout-s 1000");
    Job::start(command.args(["--rsh", "sh /run/stuck"]).args(hosts::this_test())).succeed();
}
