//! The daemon's file, its socket and its cluster, and what they refuse.

use crate::hosts::{among_hosts, shell};
use crate::nodes::*;
use crate::*;
use std::io::Write;
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::control::{Card, FromRank, ToRank, encode};
use unisono_uapi::named::Application;
use unisono_uapi::status::Place;

fn apply(name: &str, size: u32, rank: Option<u32>) -> FromRank {
    let (ranks, incarnation) = (rank.map_or(0..size, |rank| rank..rank + 1), fastrand::u64(..));
    FromRank::Apply(Application { name: name.into(), size, ranks, incarnation })
}

#[test]
fn a_bad_config_names_the_line_and_the_fix() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    write_private(&path("key"), KEY);
    write_private(&path("short"), "secret");
    std::fs::write(path("open"), KEY).unwrap();
    shell(&format!("chmod 644 {:?}", path("open")));
    let check = |text: &str| {
        std::fs::write(path("daemon.toml"), format!("\u{feff}# A comment\r\n\r\n{text}")).unwrap();
        let mut command = Command::new(LAUNCHER);
        Job::start(command.args(["daemon", "--check", "--config"]).arg(path("daemon.toml"))).end()
    };
    for (text, message) in [
        ("sockit = 1", "line 3: unknown field `sockit`, expected one of `name`, `socket`"),
        ("socket = /run/x", "line 3: "),
        ("socket = 'x'", "line 3: the socket needs an absolute path"),
        ("xdp-group = 'no-such-group'", "line 3: there is no group \"no-such-group\""),
        ("[quota]\nqueues = -1", "line 4: "),
        ("[interface.eth0]\nnative = 'yes'", "line 4: "),
        ("name = 'a'\nmetrics = '127.0.0.1:1'", "line 4: with no cluster.key-file"),
        ("[cluster]\nseeds = ['h1']", "line 3: missing field `key-file`"),
        ("[cluster]\nkey-file = 'key'", "line 4: a cluster needs seeds"),
        ("[cluster]\nkey-file = 'key'\nseeds = ['h1, h2']", "line 5: a seed is HOST"),
        ("[cluster]\nkey-file = 'key'\naddress = '0.0.0.0'", "line 5: give the one address"),
        ("[cluster]\nseeds = ['h1']\nkey-file = 'none'", "none: No such file"),
        ("[cluster]\nseeds = ['h1']\nkey-file = 'short'", "short: a key has 32 to"),
        ("[cluster]\nseeds = ['h1']\nkey-file = 'open'", "`chmod 600` it"),
    ] {
        assert!(check(text).expect(255, message).err.contains("daemon.toml: line "));
    }
    let seeds = r#"seeds = ["h1", "h2:99", "[2001:db8::1]:99", "2001:db8::2"]"#;
    let full = check(&format!("[cluster]\nkey-file = 'key'\n{seeds}")).expect(0, "").out;
    assert!(full.contains(seeds) && full.contains("port = 7470"), "{full}");
    assert_eq!(check(&full).expect(0, "").out, full);
}

#[test]
fn one_daemon_holds_a_socket_and_a_dead_ones_is_taken_over() {
    let mut daemon = Daemon::start(None, "", "");
    Job::start(&mut daemon.command()).end().expect(255, "another daemon is serving it");
    daemon.kill();
    daemon.revive();
    assert_eq!(daemon.nodes_that_are("up"), 1);
    send(daemon.pid(), Signal::TERM);
    eventually(|| !daemon.socket.exists());
}

#[test]
fn bad_clients_are_refused_in_words_while_a_job_runs_on() {
    as_rank(|endpoint| {
        println!("joined");
        if endpoint.rank() == Rank(0) {
            read_all(std::io::stdin());
        }
        all_to_all(endpoint, 5, 1000)
    });
    let daemon = Daemon::start(None, "[quota]\nconnections = 8", "");
    let mut command = launcher(&format!("-n 2 --daemon {}", daemon.socket.display()));
    let mut job = Job::start(command.args(hosts::this_test()).stdin(Stdio::piped()));
    job.next_line("joined");
    job.next_line("joined");
    let saying = |bytes: &[u8]| {
        let mut line = daemon.line();
        line.send_encoded(bytes.to_vec(), Vec::new());
        line
    };
    let slow = saying(&encode(&FromRank::AskStatus)[..3]);
    assert_refused(saying(&[WIRE_VERSION + 1, 0, 0, 0, 0]), "use one release of Unisono");
    assert_refused(saying(&[WIRE_VERSION, 0, 0, 2, 0]), "131072 bytes is over the limit of 65536");
    assert_refused(saying(&[WIRE_VERSION, 1, 0, 0, 0, 99]), "malformed");
    assert_refused(saying(&encode(&FromRank::Join(Rank(0)))), "has no place here");
    assert_refused(saying(&encode(&apply("a\nb", 2, None))), "no control characters");
    assert_refused(saying(&encode(&apply("job", u32::MAX, None))), "a job has 1 to 65536 ranks");
    assert_refused(saying(&encode(&apply("job", 2, Some(2)))), "has no rank 2");
    let visit = encode(&FromRank::Visit(Place { job: 1, size: 1, rank: Rank(0) }));
    let card = encode(&FromRank::Card(Card {
        incarnation: 1,
        max_unmatched: 1,
        net: None,
        module: None,
        machine: None,
    }));
    assert_refused(saying(&[&visit[..], &card].concat()), "has no place here");
    let idle: Vec<_> = (0..5).map(|_| daemon.line()).collect();
    assert_refused(daemon.line(), "raise quota.connections");
    eventually(|| {
        let mut burst: Vec<_> = (0..300).map(|_| daemon.line()).collect();
        burst.iter_mut().any(|line| format!("{:?}", answer(line)).contains("1000 times a second"))
    });
    drop(idle);
    assert_refused(slow, "no request within 5s");

    let status = daemon.status();
    assert_eq!(status["nodes"][0]["refusals"]["version"], 1);
    assert!(daemon.log().lines().count() < 40, "the log is flooded");
    drop(job.launcher.stdin.take());
    job.succeed();
}

#[test]
fn another_user_can_neither_join_nor_see_a_job_and_has_a_quota_apart() {
    let Some(_) = among_hosts("2") else { return };
    let daemons = Daemon::cluster(2, "[quota]\nconnections = 2");
    let asking = |uid, request: FromRank| {
        let mut line = daemons[0].line_of(uid);
        line.send(&request);
        line
    };
    let mut owner = asking(1001, apply("theirs", 3, None));
    assert!(matches!(answer(&mut owner), ToRank::Admitted(_)));
    assert_refused(asking(1002, apply("theirs", 3, None)), "is another user's");
    assert_refused(asking(1001, apply("theirs", 4, None)), "has 3 ranks, not 4");
    assert_refused(asking(1001, apply("theirs", 3, Some(0))), "another process holds rank 0");
    let ranks_seen_by = |uid| {
        let mut line = daemons[1].line_of(uid);
        line.send(&FromRank::AskStatus);
        let ToRank::Status(nodes) = answer(&mut line) else { panic!("no status") };
        nodes.iter().map(|node| node.ranks.len()).sum::<usize>()
    };
    assert_eq!([1002, 1001, 0].map(ranks_seen_by), [0, 1, 1]);
    let mut abroad = daemons[1].line_of(1001);
    abroad.send(&apply("theirs", 3, None));
    assert_refused(abroad, "another network namespace");
    let visit = || FromRank::Visit(Place { job: 1, size: 1, rank: Rank(0) });
    let mut beggar = asking(1003, visit());
    let answers: Vec<_> = (0..200)
        .map(|_| {
            beggar.send(&FromRank::WantQueue("eth0".into(), Default::default()));
            answer(&mut beggar)
        })
        .take_while(|it| matches!(it, ToRank::NoQueue(why) if why.contains("can set xdp-group")))
        .collect();
    assert!((100..200).contains(&answers.len()));
    assert!(daemons[0].status()["nodes"].to_string().contains(r#""flood":1"#));
    let _second = daemons[0].line_of(1001);
    assert_refused(daemons[0].line_of(1001), "user 1001 holds 2 connections");
    assert!(matches!(answer(&mut asking(1002, apply("mine", 1, None))), ToRank::Admitted(_)));
}

#[test]
fn a_cluster_takes_only_its_key_and_version_and_finds_a_restarted_seed() {
    let Some(_) = among_hosts("5") else { return };
    let mut daemons = Daemon::cluster(3, "");
    let stranger = Daemon::start(Some(4), "[cluster]\nkey-file = 'key'\nseeds = ['h1']", &KEY[1..]);
    for daemon in [&daemons[0], &stranger] {
        eventually(|| daemon.log().contains("it has another cluster key"));
    }
    let call = || std::net::TcpStream::connect("h2:7470").unwrap();
    call().write_all(&[WIRE_VERSION + 1]).unwrap();
    eventually(|| daemons[1].log().contains("use one release of Unisono"));
    let _silent: Vec<_> = (0..20).map(|_| call()).collect();
    assert_eq!((daemons[1].nodes_that_are("up"), stranger.nodes_that_are("up")), (3, 1));
    for words in ["too many unproven callers", "did not finish its handshake"] {
        eventually(|| daemons[1].log().contains(words));
    }

    let _keyless = Daemon::start(Some(5), "", "");
    assert_eq!(shell("ip netns exec h5 ss -Hatuw"), "");

    daemons[0].kill();
    assert_eq!(daemons[2].nodes_that_are("silent"), 1);
    daemons[0].revive();
    daemons.iter().for_each(|daemon| eventually(|| daemon.nodes_that_are("up") == 3));
}
