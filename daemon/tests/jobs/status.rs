//! `unisono status`, and the metrics.

use crate::hosts::among_hosts;
use crate::nodes::*;
use crate::*;
use unisono::Any;

#[test]
fn status_says_what_each_rank_of_a_stuck_job_waits_for_with_or_without_a_daemon() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 1, 8)?;
        match endpoint.rank().0 {
            0 => endpoint.recv(1, 7, &mut [0u8]).map(drop)?,
            1 => endpoint.send(2, 9, &vec![0u8; 1 << 20])?,
            2 => std::thread::sleep(JOB_TIME_LIMIT),
            _ => {
                println!("pid {}", std::process::id());
                endpoint.probe(Any, Any).map(drop)?
            }
        }
        Ok(())
    });
    // In a host of its own, it sees no other test's jobs.
    let Some(_) = among_hosts("pair") else { return };
    let mut daemon = Daemon::start(None, "", "");
    let mut job = Job::of_this_test(&format!("-n 4 --daemon {}", daemon.socket.display()));
    let last = job.next_pid();
    let expected = [
        "4 of 4 ranks in view",
        "shm:0,2-3",
        "s for a message from rank 1 (tag 7)\n",
        "s for rank 2 to receive 1048576 bytes (tag 9)\n",
        "computing\n",
        "s for a message from any rank (any tag)\n",
    ];
    for health in ["up", "no_daemon"] {
        eventually(|| {
            let table = daemon.show("");
            expected.iter().all(|words| table.contains(words))
        });
        assert_eq!(daemon.nodes_that_are(health), 1);
        daemon.kill();
    }
    let report = &daemon.status()["jobs"][0]["ranks"][1]["report"];
    assert_eq!(report["operations"][0]["stage"], "send_unmatched");
    send(last, Signal::STOP);
    assert!(daemon.show("").contains("not answering"));

    let mut watch = Command::new(LAUNCHER);
    let mut watch = Job::start(watch.args(["status", "--json", "--watch", "--daemon", "off"]));
    send(last, Signal::KILL);
    job.end().expect(137, "rank 3");
    while !watch.next_line("{").ends_with(r#""jobs":[]}"#) {}
    watch.signal(Signal::TERM);
}

#[test]
fn a_rank_that_waits_in_init_says_so() {
    as_rank(|_| Ok(()));
    let Some(_) = among_hosts("pair") else { return };
    let mut command = script("-n 2", r#"[ $UNISONO_RANK = 1 ] && exec sleep 60; exec "$0" "$@""#);
    let job = Job::start(command.args(hosts::this_test()));
    eventually(|| {
        let table =
            Job::start(Command::new(LAUNCHER).args(["status", "--daemon", "off"])).succeed();
        table.out.contains("1 of 2 ranks") && table.out.contains("waiting in init")
    });
    job.signal(Signal::TERM);
    job.end();
}
