//! The task board with real processes: the local mode, a board's store, and workers that die.

use crate::hosts::among_hosts;
use crate::nodes::*;
use crate::*;
use serde_json::Value;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// A directory that work can write to, whoever it runs as.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(&scratch.0, Permissions::from_mode(0o777)).unwrap();
        write_private(&scratch.path("key"), KEY);
        scratch
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    fn write_task(&self, text: &str) {
        fs::write(self.path("task.toml"), format!("directory = '.'\n{text}")).unwrap();
    }

    fn start(&self, mut command: Command, words: &str) -> Job {
        command.arg("board").args(words.split(' ')).current_dir(&self.0).stdin(Stdio::null());
        Job::start(command.env("UNISONO_BOARD_KEY_FILE", "key").env("UNISONO_DAEMON", "off"))
    }

    fn board(&self, words: &str) -> Ended {
        self.start(Command::new(LAUNCHER), words).end()
    }

    fn submit(&self, board: &str, text: &str) -> String {
        self.write_task(text);
        self.board(&format!("submit task.toml --board {board}")).expect(0, "").out.trim().into()
    }

    /// Starts a board, and returns it with its address.
    fn serve(&self, host: Option<u32>, store: &str, address: &str) -> (Child, String) {
        let mut command = on(host, LAUNCHER);
        command.args([
            "board",
            "serve",
            "--key-file",
            "key",
            "--store",
            store,
            "--listen",
            address,
        ]);
        let log = File::create(self.path("log")).unwrap();
        let board = command.current_dir(&self.0).stderr(log).spawn().unwrap();
        eventually(|| self.read("log").contains("kept in"));
        (board, self.read("log").split([' ', ',']).nth(4).unwrap().into())
    }

    /// The process that wrote its number to a file.
    fn pid_in(&self, name: &str) -> Pid {
        eventually(|| self.read(name).ends_with('\n'));
        Pid::from_raw(self.read(name).trim().parse().unwrap()).unwrap()
    }
}

fn kill(mut process: Child) {
    process.kill().unwrap();
    process.wait().unwrap();
}

fn subtask(name: &str, script: &str, more: &str) -> String {
    format!("[[subtask]]\nname = '{name}'\ncommand = ['sh', '-c', '''{script}''']\n{more}\n")
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_local_mode_runs_a_graph_and_reports_what_fails() {
    let scratch = Scratch::new();
    scratch.write_task(
        &[
            "env.GREETING = 'hello'\n".into(),
            subtask("sum", "cat part.*; echo $GREETING $UNISONO_SUBTASK", "after = ['part']"),
            subtask("part", "echo {index} > part.{index}", "count = 3"),
            "[[subtask]]\nname = 'text'\ncommand = ['echo', '$HOME; `id` *']\n".into(),
            subtask("bad", "echo the cause >&2; exit 7", ""),
            subtask("never", "echo ran", "after = ['bad']"),
            subtask("stuck", "sleep 100", "timeout = '50ms'"),
            subtask("parent", "sleep 100 & echo $! > orphan", ""),
            "[[subtask]]\nname = 'absent'\ncommand = ['no-such-program']\n".into(),
        ]
        .concat(),
    );
    let ended = scratch.board("submit --local task.toml");
    let Ended { out, err, .. } = ended.expect(1, "6 of 10 subtasks succeeded, 3 failed");
    assert_eq!(out, "0\n1\n2\nhello sum\n$HOME; `id` *\n");
    for words in [
        "subtask bad failed with status 7, on local",
        "\nthe cause\n",
        "subtask stuck was killed at its timeout",
        "subtask absent could not be run (no-such-program",
    ] {
        assert!(err.contains(words), "{err}");
    }
    eventually(|| state_of(scratch.pid_in("orphan")).is_none());

    scratch.write_task(&subtask("a", "true", "after = ['a']"));
    scratch.board("submit --local task.toml").expect(255, "task.toml: line 2: a cycle");
}

#[test]
fn work_has_no_privilege_bounded_output_and_may_have_ranks() {
    let scratch = Scratch::new();
    scratch.write_task(
        &[
            subtask("who", "id -u; id -G; grep -E 'Cap(Prm|Eff|Amb)|NoNew' /proc/self/status", ""),
            subtask("loud", "echo first; head -c 20000000 /dev/zero; echo last", ""),
            subtask("job", "echo $UNISONO_RANK/$UNISONO_SIZE", "ranks = 3"),
        ]
        .concat(),
    );
    // The checkout may be closed to the user that launches the ranks.
    let copy = scratch.path("unisono");
    assert!(Command::new("install").arg(LAUNCHER).arg(&copy).status().unwrap().success());
    let ended = scratch.start(Command::new(copy), "submit --local --json task.toml").succeed();
    let results = json_lines(&ended.out);
    let [who, loud, job] = [0, 1, 2].map(|place| results[place]["stdout"].as_str().unwrap());
    assert!(!who.split_whitespace().any(|id| id == "0"), "{who}");
    assert!(
        who.matches(&"0".repeat(16)).count() == 3 && who.ends_with("NoNewPrivs:\t1\n"),
        "{who}"
    );
    assert!(loud.starts_with("first\n") && loud.ends_with("last\n") && loud.len() < 270_000);
    assert!(loud.contains("[19737867 bytes left out]"));
    assert!(["0/3", "1/3", "2/3"].iter().all(|rank| job.contains(rank)), "{job}");
}

#[test]
fn a_worker_needs_the_key_and_a_user_other_than_root() {
    let scratch = Scratch::new();
    let cluster = "[cluster]\nkey-file = 'key'\naddress = '127.0.0.1'";
    let check = |text: &str| {
        fs::write(scratch.path("daemon.toml"), text).unwrap();
        let mut command = Command::new(LAUNCHER);
        Job::start(command.args(["daemon", "--check", "--config"]).arg(scratch.path("daemon.toml")))
            .end()
    };
    assert!(!check(cluster).expect(0, "").out.contains("worker"));
    check("\n[worker]\nboards = ['h1']").expect(255, "line 2: a worker needs the cluster's key");
    for (line, message) in [
        ("user = 'root'", "line 6: work never runs as root"),
        ("user = 0", "line 6: work never runs as root"),
        ("user = 4294967295", "line 6: there is no user"),
        ("slots = 0", "line 6: a worker has 1 to"),
        ("directory = 'here'", "line 4: here is not the absolute path"),
    ] {
        check(&format!("{cluster}\n[worker]\nboards = ['h1']\n{line}")).expect(255, message);
    }
    let full =
        check(&format!("{cluster}\n[worker]\nboards = ['h1']\nuser = 'nobody'")).expect(0, "");
    assert_eq!(check(&full.out).expect(0, "").out, full.out);
}

#[test]
fn a_board_takes_only_its_key_and_keeps_every_accepted_task_through_sigkill() {
    let scratch = Scratch::new();
    let (mut board, mut address) = scratch.serve(None, "store", "127.0.0.1:0");
    scratch.board("serve --store store").expect(255, "store: another board is serving it");
    write_private(&scratch.path("wrong"), &KEY.to_uppercase());
    write_private(&scratch.path("narrow"), &scratch.board("key").expect(0, "").out);
    let list = |key| scratch.board(&format!("list --key-file {key} --board {address}"));
    list("wrong").expect(255, "it has another cluster key");
    list("narrow").expect(0, "");

    scratch.write_task(&subtask("a", "true", "count = 500"));
    let mut accepted = Vec::new();
    for _ in 0..4 {
        let words = format!("submit task.toml --board {address}");
        let mut submitters: Vec<_> =
            (0..6).map(|_| scratch.start(on(None, LAUNCHER), &words)).collect();
        // The board dies right after one answer, with others under way.
        accepted.push(submitters[0].next_line(""));
        kill(board);
        for submitter in submitters {
            submitter.signal(Signal::KILL);
            accepted.extend(submitter.end().out.lines().map(String::from));
        }
        (board, address) = scratch.serve(None, "store", "127.0.0.1:0");
        let listed = scratch.board(&format!("list --board {address}")).expect(0, "").out;
        assert!(accepted.iter().all(|task| listed.contains(task)), "{accepted:?}\n{listed}");
    }
    let result = format!("result {} --board {address}", accepted[0]);
    scratch.board(&result).expect(3, "waiting after");
    scratch.board(&result.replace("result", "cancel")).expect(0, "cancelled");
    scratch.board(&result).expect(1, "0 of 500 subtasks");
    scratch.board(&format!("result 1 --board {address}")).expect(255, "no board has a task");
    kill(board);
}

#[test]
fn on_eight_hosts_a_batch_finishes_with_a_worker_and_a_board_killed() {
    let Some(_) = among_hosts("8") else { return };
    let scratch = Scratch::new();
    let serve = |host| scratch.serve(Some(host), &format!("store{host}"), "0.0.0.0:7471").0;
    let (first_board, second_board) = (serve(1), serve(2));
    let mut daemons = Daemon::cluster(8, "[worker]\nboards = ['h1', 'h2']\nslots = 1");

    // Alone on the cluster, a task's first subtask runs on its leader.
    let hold = "echo $PPID > leader; echo $$ > held; mkdir once 2> /dev/null && sleep 100; true";
    let square = "echo {index} >> starts; sleep 0.2; echo $(({index} * {index})) > square.{index}";
    let sum = "echo $(($(cat square.* | paste -sd+)))";
    let batch = [
        subtask("hold", hold, "work = 10"),
        subtask("square", square, "count = 48\nwork = 0.2"),
        subtask("sum", sum, "after = ['hold', 'square']"),
    ];
    let task = scratch.submit("h1", &batch.concat());
    let (leader, held) = (scratch.pid_in("leader"), scratch.pid_in("held"));
    let other = scratch.submit("h2", &subtask("a", "sleep 0.1; echo {index}", "count = 20"));
    let waiter =
        scratch.start(on(None, LAUNCHER), &format!("result {task} --wait --json --board h2,h1"));
    eventually(|| scratch.read("starts").lines().count() >= 16);
    daemons.iter_mut().find(|daemon| daemon.pid() == leader).unwrap().kill();
    kill(first_board);
    eventually(|| state_of(held).is_none());
    let first_board = serve(1);
    let numbers: String = (0..20).map(|number| format!("{number}\n")).collect();
    let ended = scratch.board(&format!("result {other} --wait --board h1,h2"));
    assert_eq!(ended.expect(0, "solved").out, numbers);

    let results = json_lines(&waiter.succeed().out);
    let (subtasks, entry) = (&results[..50], &results[50]);
    assert_eq!(subtasks[49]["stdout"], format!("{}\n", (0..48).map(|it| it * it).sum::<u32>()));
    assert!(entry["succeeded"] == 50 && entry["leaders"].as_u64() >= Some(2), "{entry}");
    let workers: std::collections::HashSet<_> = subtasks.iter().map(|it| &it["worker"]).collect();
    assert!(workers.len() >= 7, "{workers:?}");
    // What had been recorded did not run again.
    assert!(scratch.read("starts").lines().count() < 48 + 16);

    let endless = subtask("a", "echo $$ > endless.{index}; sleep 100", "count = 3");
    let task = scratch.submit("h2", &endless);
    let pids = [0, 1, 2].map(|index| scratch.pid_in(&format!("endless.{index}")));
    scratch.board(&format!("cancel {task} --board h1,h2")).expect(0, "cancelled");
    eventually(|| pids.iter().all(|&pid| state_of(pid).is_none()));
    kill(first_board);
    kill(second_board);
}

#[test]
fn simulate_prints_its_figures_and_draws_a_timeline() {
    let scratch = Scratch::new();
    let words = "simulate --workers 30 --boards 2 --tasks 12 --fail 0.1 --json --svg timeline.svg";
    let report = json_lines(&scratch.board(words).expect(0, "").out).remove(0);
    assert!(report["submitted"] == 12 && report["solved"] == 12 && report["workers_failed"] == 3);
    assert!(report["on_time"].is_u64() && report["useful_share"].as_f64() > Some(0.94), "{report}");
    assert!(scratch.read("timeline.svg").matches("<rect").count() > 120);
    scratch.board("simulate --fail 10").expect(255, "fail must be from 0 to 1, not 10");
}
