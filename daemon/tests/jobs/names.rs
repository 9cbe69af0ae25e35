//! The name service, under each way of starting a job.

use super::*;
use crate::hosts::{among_hosts, this_test};
use crate::nodes::{Daemon, on};
use std::io::Write;
use unisono::names::{self, Answer, Holder, Name, Request, Space};

fn name(text: impl ToString) -> Name {
    Name::new(Space::Mailbox, text.to_string())
}

fn ask(endpoint: &Endpoint, request: Request) -> Answer {
    names::ask(endpoint, request, Some(Instant::now() + Duration::from_secs(20))).unwrap()
}

/// Returns once every rank has come to `stage`.
fn meet(endpoint: &Endpoint, stage: &str) {
    let sign = |rank| name(format_args!("{stage} {rank}"));
    assert_eq!(ask(endpoint, Request::Claim(sign(endpoint.rank()), 0)), Answer::Done);
    for rank in endpoint.ranks() {
        assert_eq!(
            ask(endpoint, Request::Await(sign(rank))),
            Answer::Found(Holder { rank, id: 0 })
        );
    }
}

/// All ranks contend for the same names and join a set. Then rank 0 leaves, and the others see its
/// names go.
fn contend(endpoint: &mut Endpoint, contested: u64) -> Result<()> {
    let (rank, set) = (endpoint.rank(), Name::new(Space::MailboxGroup, "all"));
    assert_eq!(ask(endpoint, Request::Watch(set.clone())), Answer::Done);
    meet(endpoint, "watching");
    let winner = |id| match ask(endpoint, Request::Claim(name(id), id)) {
        Answer::Done => rank.0,
        Answer::Taken(holder) if holder.id == id && holder.rank != rank => holder.rank.0,
        other => panic!("{other:?}"),
    };
    let winners: Vec<_> = (0..contested).map(winner).collect();
    assert_eq!(ask(endpoint, Request::Join(set.clone(), 1)), Answer::Done);
    endpoint.ranks().try_for_each(|other| endpoint.send(other, 0, &winners))?;
    for other in endpoint.ranks() {
        assert!(endpoint.recv_vec::<u32>(other, 0)?.1 == winners);
    }
    let all: Vec<_> = endpoint.ranks().map(|rank| Holder { rank, id: 1 }).collect();
    assert_eq!(names::members(endpoint, &set).unwrap(), all);
    let (next, last) = ((rank.0 + 1) % endpoint.size(), endpoint.size() - 1);
    assert_eq!(ask(endpoint, Request::Lookup(name("nobody's"))), Answer::Missing);
    let found = Answer::Found(Holder { rank: Rank(next), id: 0 });
    assert_eq!(ask(endpoint, Request::Lookup(name(format_args!("watching {next}")))), found);
    if rank == Rank(0) {
        return (1..=last).try_for_each(|other| endpoint.recv::<u8>(other, 1, &mut []).map(drop));
    }
    endpoint.send::<u8>(0, 1, &[])?;
    eventually(|| ask(endpoint, Request::Lookup(name("watching 0"))) == Answer::Missing);
    eventually(|| names::members(endpoint, &set).unwrap() == all[1..]);
    assert_eq!(
        ask(endpoint, Request::Lookup(name("watching 1"))),
        Answer::Found(Holder { rank: Rank(1), id: 0 })
    );
    (1..=last).try_for_each(|other| endpoint.send::<u8>(other, 2, &[]))?;
    (1..=last).try_for_each(|other| endpoint.recv::<u8>(other, 2, &mut []).map(drop))
}

#[test]
fn threads_of_a_test_share_names() {
    unisono::testing::run(3, |endpoint| contend(endpoint, 200));
}

#[test]
fn ranks_of_two_hosts_make_thousands_of_names() {
    as_rank(|endpoint| contend(endpoint, 2000));
    let Some(rsh) = among_hosts("2") else { return };
    Job::of_this_test(&format!("-n 3 {}", network::across(&rsh, 2))).succeed();
}

#[test]
fn a_wait_for_a_name_ends_when_nobody_is_left_to_claim_it() {
    unisono::testing::run(2, |endpoint| {
        if endpoint.rank() == Rank(0) {
            let outcome = names::ask(endpoint, Request::Await(name("never")), None);
            assert!(matches!(outcome, Err(unisono::Error::Deadlock)));
        }
        Ok(())
    });
}

#[test]
fn a_stopped_watcher_delays_a_join_and_a_killed_rank_loses_its_names() {
    as_rank(|endpoint| {
        let (set, own) = (name("set"), rustix::process::getpid());
        if endpoint.rank() == Rank(1) {
            ask(endpoint, Request::Watch(set.clone()));
            ask(endpoint, Request::Claim(name("pid"), own.as_raw_pid() as u64));
            // SAFETY: it takes a number. Unlike `kill`, it stops this thread before it returns.
            unsafe { libc::raise(libc::SIGSTOP) };
            assert_eq!(names::members(endpoint, &set).unwrap().len(), 2);
            send(own, Signal::KILL);
        }
        let Answer::Found(holder) = ask(endpoint, Request::Await(name("pid"))) else { panic!() };
        let watcher = Pid::from_raw(holder.id as i32).unwrap();
        eventually(|| state_of(watcher).unwrap().0 == 'T');
        (1..3)
            .for_each(|id| assert_eq!(ask(endpoint, Request::Join(set.clone(), id)), Answer::Done));
        send(watcher, Signal::CONT);
        eventually(|| ask(endpoint, Request::Claim(name("pid"), 0)) == Answer::Done);
        println!("taken over");
        Ok(())
    });
    let ended = Job::of_this_test("-n 2 --keep-going").end().expect(137, "rank 1");
    assert!(ended.out.contains("taken over"), "{}", ended.err);
}

#[test]
fn without_an_agent_the_lowest_rank_that_is_left_serves_the_names() {
    as_rank(|endpoint| contend(endpoint, 300));
    let Some(mpiexec) = installed("mpiexec.hydra", "mpich") else { return };
    let Some(rsh) = among_hosts("2") else { return };
    let mut command = Command::new(mpiexec);
    command.args(["-launcher", "rsh", "-launcher-exec", &rsh, "-hosts", "h1:2,h2:2", "-n", "4"]);
    Job::start(command.args(this_test()).env(engines::RANK_MARK, "1").stdin(Stdio::null()))
        .succeed();
}

/// Starts this test as a rank of a named job of three.
fn member(daemon: &Daemon, rank: u32) -> Job {
    let mut command = on(daemon.host, "env");
    command.args(["UNISONO_JOB=job", "UNISONO_SIZE=3", &format!("UNISONO_RANK={rank}")]);
    Job::start(
        command.args(this_test()).env("UNISONO_DAEMON", &daemon.socket).stdin(Stdio::piped()),
    )
}

#[test]
fn daemons_keep_a_name_unique_across_their_cluster() {
    as_rank(|endpoint| contend(endpoint, 300));
    let Some(_) = among_hosts("2") else { return };
    let daemons = Daemon::cluster(2, "");
    let members = [(0, 0), (1, 1), (1, 2)].map(|(host, rank)| member(&daemons[host], rank));
    members.into_iter().for_each(|member| drop(member.succeed()));
}

#[test]
fn names_outlive_their_daemon_and_not_their_owner() {
    as_rank(|endpoint| {
        for order in std::io::stdin().lines().map(std::result::Result::unwrap) {
            let request = match order.split_once(' ').unwrap() {
                ("claim", text) => Request::Claim(name(text), 0),
                ("await", text) => Request::Await(name(text)),
                (_, text) => Request::Lookup(name(text)),
            };
            println!("= {:?}", ask(endpoint, request));
        }
        Ok(())
    });
    let Some(_) = among_hosts("2") else { return };
    let order = |job: &mut Job, order: &str| {
        writeln!(job.launcher.stdin.as_ref().unwrap(), "{order}").unwrap();
        job.next_line("=")
    };
    let mut daemons = Daemon::cluster(2, "");
    let [mut near, mut far] = [0, 1].map(|rank| member(&daemons[rank], rank as u32));
    assert_eq!(order(&mut near, "claim a"), "Done");
    assert!(order(&mut far, "await a").starts_with("Found"));
    daemons[0].kill();
    assert!(order(&mut far, "claim a").starts_with("Taken"));
    // Now only the owner knows.
    daemons[1].kill();
    writeln!(near.launcher.stdin.as_ref().unwrap(), "claim b").unwrap();
    daemons.iter_mut().for_each(Daemon::revive);
    assert_eq!(near.next_line("="), "Done");
    assert!(order(&mut far, "await b").starts_with("Found"));
    assert!(order(&mut far, "claim a").starts_with("Taken"));
    near.signal(Signal::KILL);
    eventually(|| order(&mut far, "find a") == "Missing");
    assert_eq!(order(&mut far, "claim b"), "Done");
}
