//! Jobs under the real Slurm and Hydra, started among test hosts.

use crate::hosts::{among_hosts, shell, this_test};
use crate::*;
use unisono::Driver;

/// Tells a test that another launcher has started it as a rank.
pub const RANK_MARK: &str = "TEST_IS_A_RANK";

/// Runs this test under `launcher`. A `change` is shell text that rank 1 runs first.
fn under(launcher: &str, change: &str) -> Job {
    let mut words = launcher.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let wrapper = format!("[ \"$PMI_RANK\" != 1 ] || {{ :; {change}\n}}; exec \"$0\" \"$@\"");
    command.args(words).args(["sh", "-c", &wrapper]).args(this_test());
    Job::start(command.env(RANK_MARK, "1").stdin(Stdio::null()))
}

/// Checks an exchange, and prints the ranks that share memory with this one.
fn talk(endpoint: &mut Endpoint) -> Result<()> {
    if std::env::var_os("TEST_DIES").is_some() {
        send(rustix::process::getpid(), Signal::KILL);
    }
    // Whoever dies does so before any contact.
    match (endpoint.rank().0, endpoint.size()) {
        (0, 2..) => _ = endpoint.recv::<u8>(1, 0, &mut [])?,
        (1, _) => endpoint.send::<u8>(0, 0, &[])?,
        _ => {}
    }
    all_to_all(endpoint, 3, if endpoint.size() > 8 { 100 } else { 1 << 20 })?;
    let is_near = |rank: &Rank| endpoint.driver(*rank).unwrap() == Driver::Shm;
    let near: Vec<_> = endpoint.ranks().filter(is_near).map(|rank| rank.0).collect();
    println!("rank {} of {} is near {near:?}", endpoint.rank(), endpoint.size());
    all_to_all(endpoint, 1, 100)
}

#[track_caller]
fn expect_ranks(job: Job, count: usize, line: &str) -> String {
    let Ended { out, err, .. } = job.succeed();
    assert!(out.matches(" is near ").count() == count && out.contains(line), "{out}{err}");
    err
}

#[track_caller]
fn expect_failure(job: Job, message: &str) {
    let Ended { status, out, err } = job.end();
    let printed = out + &err;
    // No status means that the job hung until its time limit.
    let has_failed = status.is_some_and(|status| status != 0);
    assert!(has_failed && printed.contains(message) && !printed.contains(" is near "), "{printed}");
}

/// Starts a cluster of h1 and h2, which ends with the test hosts.
fn start_slurm(rsh: &str) {
    std::fs::create_dir("/run/slurm").unwrap();
    let config = "ClusterName=test\nSlurmctldHost=h1\nSlurmUser=root
        AuthInfo=socket=/run/slurm/munge.socket\nMailProg=/bin/true
        StateSaveLocation=/run/slurm/state\nSlurmdSpoolDir=/run/slurm/%n
        SlurmctldPidFile=/run/slurm/control.pid\nSlurmdPidFile=/run/slurm/%n.pid
        SlurmctldLogFile=/run/slurm/control.log\nSlurmdLogFile=/run/slurm/%n.log
        ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none
        SlurmdParameters=config_overrides\nReturnToService=2
        NodeName=h[1-2] CPUs=32\nPartitionName=all Nodes=ALL Default=YES\n";
    std::fs::write("/run/slurm/slurm.conf", config).unwrap();
    shell(&format!(
        "cd /run/slurm; export SLURM_CONF=$PWD/slurm.conf; exec > log
        echo CgroupPlugin=cgroup/v1 > cgroup.conf
        (umask 077; head -c 64 /dev/urandom > munge.key)
        munged --force --key-file $PWD/munge.key --socket $PWD/munge.socket \
            --pid-file $PWD/munge.pid --log-file $PWD/munge.log --seed-file $PWD/munge.seed
        slurmctld; {rsh} h1 slurmd; {rsh} h2 slurmd
        for _ in $(seq 200); do
            [ \"$(sinfo -h -o '%D %t')\" != '2 idle' ] || exit 0
            sleep 0.1
        done
        tail ./*.log >&2; exit 1"
    ));
}

#[test]
fn slurm_starts_a_job_with_pmi2_and_is_refused_without() {
    as_rank(talk);
    let Some(_) = installed("slurmd", "slurm-wlm") else { return };
    let Some(rsh) = among_hosts("2") else { return };
    start_slurm(&rsh);
    let srun = |flags: &str, change| {
        under(&format!("env SLURM_CONF=/run/slurm/slurm.conf srun {flags}"), change)
    };
    expect_ranks(srun("--mpi=pmi2 -N2 -n4 -m cyclic", ""), 4, "rank 3 of 4 is near [1, 3]");
    // The cards of these take several values.
    let notices = expect_ranks(srun("--mpi=pmi2 -N2 -n40", ""), 40, "rank 39 of 40");
    assert!((2..=4).contains(&notices.matches("using udp, not xdp").count()), "{notices}");
    for nodes in ["-N1", "-N2"] {
        let job = srun(&format!("--mpi=pmi2 -n2 {nodes}"), "export TEST_DIES=1");
        expect_failure(job, "rank 1 is gone");
    }
    expect_ranks(srun("-n1", ""), 1, "rank 0 of 1");
    expect_failure(srun("-N2 -n2", ""), "use `srun --mpi=pmi2`");
    let broken = srun("--mpi=pmi2 -N2 -n2", "export UNISONO_INTERFACE=eth9");
    expect_failure(broken, "rank 1 failed before it had joined");
}

#[test]
fn hydra_starts_a_job_and_ends_it_when_a_rank_is_killed() {
    as_rank(talk);
    let Some(mpiexec) = installed("mpiexec.hydra", "mpich") else { return };
    let Some(rsh) = among_hosts("2") else { return };
    let hydra = |flags: &str, change| {
        under(&format!("{} -launcher rsh -launcher-exec {rsh} {flags}", mpiexec.display()), change)
    };
    expect_ranks(hydra("-n 3", ""), 3, "rank 2 of 3 is near [0, 1, 2]");
    expect_ranks(hydra("-hosts h1:2,h2:2 -n 4", ""), 4, "rank 3 of 4 is near [2, 3]");
    expect_ranks(hydra("-hosts h1,h2 -n 40", ""), 40, "rank 39 of 40");
    expect_failure(hydra("-hosts h1,h2 -n 2", "export TEST_DIES=1"), "");
    expect_failure(hydra("-n 2 -pmi-port", ""), "leave out `-pmi-port`");
}

#[test]
fn a_launcher_that_is_not_there_or_talks_nonsense_is_an_error() {
    as_rank(talk);
    let pmi = "env PMI_RANK=0 PMI_SIZE=2 PMI_FD=0";
    expect_failure(under(pmi, ""), "descriptor 0 (PMI_FD) is not its socket");
    expect_failure(under("env OMPI_COMM_WORLD_SIZE=2", ""), "Open MPI's mpirun started this");
    for (answer, message) in [
        ("cmd=response_to_init rc=-1\n".into(), "it answered \"cmd=response_to_init rc=-1\""),
        ("x".repeat(10_000), "its answer has no end"),
        (String::new(), "it has closed the connection"),
    ] {
        let (mut ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        std::io::Write::write_all(&mut ours, answer.as_bytes()).unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        let mut command = Command::new("env");
        command.args(pmi.split(' ').skip(1)).args(this_test()).env(RANK_MARK, "1");
        expect_failure(Job::start(command.stdin(std::os::fd::OwnedFd::from(theirs))), message);
    }
}
