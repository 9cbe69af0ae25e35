//! Jobs through the real `sshd`, and hosts that fall silent.

use crate::hosts::{among_hosts, shell, this_test};
use crate::*;

/// Among the test hosts, starts `sshd` on h2 and returns true.
fn has_sshd() -> bool {
    let Some(sshd) = installed("sshd", "openssh-server") else { return false };
    let Some(rsh) = among_hosts("2") else { return false };
    shell(&format!(
        "mkdir /run/sshd /run/ssh; cd /run/ssh
        for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
        echo \"h2 $(cat host.pub)\" > known
        printf '%s\\n' 'IdentityFile /run/ssh/user' 'IdentitiesOnly yes' 'IdentityAgent none' \
            'UserKnownHostsFile /run/ssh/known' 'BatchMode yes' > client
        printf '%s\\n' 'HostKey /run/ssh/host' 'AuthorizedKeysFile /run/ssh/user.pub' \
            'StrictModes no' 'PidFile none' 'SetEnv HOME=/run/ssh' > server
        printf '#!/bin/sh\\nexec %s -F /run/ssh/client \"$@\"\\n' \"$(command -v ssh)\" > ssh
        chmod +x ssh
        {rsh} h2 {} -f /run/ssh/server -E /run/ssh/log",
        sshd.display()
    ));
    eventually(|| !shell("ip netns exec h2 ss -Hlt").is_empty());
    true
}

/// The launcher without a terminal. Its `ssh` reads the test's own configuration.
fn through_ssh(flags: &str) -> Command {
    let mut command = Command::new("setsid");
    command.args([LAUNCHER, "run"]).args(flags.split(' ')).stdin(Stdio::null());
    command.env("PATH", format!("/run/ssh:{}", std::env::var("PATH").unwrap()));
    command
}

fn set_partition(is_cut: bool) {
    let state = if is_cut { "nomaster" } else { "master br0" };
    shell(&format!("ip -n switch link set port2 {state}"));
}

#[test]
fn a_job_from_a_hostfile_survives_a_short_partition() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 5, 1 << 20)?;
        if endpoint.rank() == Rank(2) {
            println!("address {}", shell("ip -o -4 address show eth0"));
        }
        while !std::path::Path::new("/run/healed").exists() && endpoint.rank() == Rank(0) {
            std::thread::sleep(Duration::from_millis(10));
        }
        all_to_all(endpoint, 20, 1 << 20)
    });
    if !has_sshd() {
        return;
    }
    std::fs::write("/run/hostfile", "# test hosts\r\nh1 slots=2\r\nroot@h2\r\n").unwrap();
    let mut job = Job::start(through_ssh("--hostfile /run/hostfile").args(this_test()));
    assert!(job.next_line("address").contains("198.18.0.2"));
    set_partition(true);
    std::thread::sleep(Duration::from_secs(2));
    set_partition(false);
    std::fs::write("/run/healed", "").unwrap();
    job.end().expect(0, "root@h2: rank 2");
}

#[test]
fn a_host_gone_for_good_is_named_and_its_ranks_end_once_it_hears() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 1, 100)?;
        if endpoint.rank() == Rank(1) {
            println!("pid {}", std::process::id());
            std::thread::sleep(JOB_TIME_LIMIT);
        }
        // The rank and the launcher notice at about the same time, and the launcher is under test.
        eprintln!("{}", endpoint.recv::<u8>(1, 0, &mut []).unwrap_err());
        std::thread::sleep(JOB_TIME_LIMIT);
        Ok(())
    });
    if !has_sshd() {
        return;
    }
    let flags = "-n 2 --hosts h1,h2 --host-timeout-s 2";
    let mut job = Job::start(through_ssh(flags).args(this_test()));
    let cut_off = job.next_pid();
    set_partition(true);
    job.end().expect(255, "h2: the host has been silent for 2s").expect(255, "rank 1 is gone");
    // Without this the login would fail by itself, for want of an answer to ARP.
    shell("ip neighbour replace 198.18.0.2 lladdr 02:00:00:00:00:02 dev eth0");
    let never_up = Job::start(through_ssh(flags).arg("true")).end();
    never_up.expect(255, "cannot start an agent on h2: no answer in 2s");
    shell("ip neighbour delete 198.18.0.2 dev eth0");
    set_partition(false);
    eventually(|| state_of(cut_off).is_none());
}

#[test]
fn a_stopped_launcher_or_rank_is_not_taken_for_dead() {
    if !has_sshd() {
        return;
    }
    let text = "echo pid $$; kill -STOP $$; echo resumed";
    let mut command = through_ssh("-n 1 --hosts h2 --host-timeout-s 2");
    let mut job = Job::start(command.args(["sh", "-c", text]));
    let rank = job.next_pid();
    std::thread::sleep(Duration::from_secs(3));
    // The group holds `ssh` too. The launcher wakes first, to find that nothing has come.
    let group = Pid::from_child(&job.launcher);
    rustix::process::kill_process_group(group, Signal::STOP).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    job.signal(Signal::CONT);
    std::thread::sleep(Duration::from_millis(300));
    rustix::process::kill_process_group(group, Signal::CONT).unwrap();
    let _ = rustix::process::kill_process(rank, Signal::CONT);
    assert_eq!(job.succeed().out, "resumed\n");
}
