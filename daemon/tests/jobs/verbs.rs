//! Jobs over RDMA. All but the first test need the guest of `scripts/with-rdma`.

use crate::hosts::{among_hosts, shell, this_test};
use crate::network::across;
use crate::*;
use rustix::mm::{self, MapFlags, ProtFlags};
use unisono::{Any, Driver, Error};

/// Over the eager limit, and so read by RDMA.
const LONG: usize = 300 << 10;
const VERBS: &str = "--driver verbs --rdma-ports rxe0";

fn other(endpoint: &Endpoint) -> u32 {
    endpoint.rank().0 ^ 1
}

/// Trades messages with the other rank until `rails` work at both ends.
fn connect(endpoint: &Endpoint, rails: usize) -> Result<()> {
    if rails > 1 {
        // Only a long message brings up a further rail.
        let sent = endpoint.isend(other(endpoint), 0, vec![0u8; LONG])?;
        endpoint.recv_vec::<u8>(other(endpoint), 0)?;
        endpoint.wait(sent)?;
    }
    loop {
        let ours = endpoint.lanes(other(endpoint))?.unwrap().rails.len();
        let mut theirs = [0];
        endpoint.send(other(endpoint), 0, &[ours])?;
        endpoint.recv(other(endpoint), 0, &mut theirs)?;
        if [ours, theirs[0]] == [rails; 2] {
            return Ok(());
        }
    }
}

/// This test as two ranks, each with its own ports.
fn on_ports(flags: &str, [first, second]: [&str; 2]) -> Job {
    let text = format!(
        r#"[ $UNISONO_RANK = 0 ] && ports={first} || ports={second}
        UNISONO_RDMA_PORTS=$ports exec "$0" "$@""#
    );
    Job::start(script(&format!("-n 2 {flags}"), &text).args(this_test()))
}

/// Keeps a link down while it lives.
struct Cut(&'static str);

impl Cut {
    fn new(interface: &'static str) -> Self {
        shell(&format!("ip link set {interface} down"));
        Self(interface)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        shell(&format!("ip link set {} up; ip neighbour flush all", self.0));
        eventually(|| !shell("rdma link").contains("DOWN"));
    }
}

#[test]
fn without_the_library_or_the_port_verbs_is_an_error_that_says_so() {
    as_rank(|endpoint| all_to_all(endpoint, 1, 8));
    let job = Job::of_this_test("-n 2 --driver verbs --rdma-ports nothing");
    let said = job.end().expect(1, "the verbs driver cannot be used").err;
    assert!(said.contains("is called nothing") || said.contains("install rdma-core"), "{said}");
    // The loader takes the first file of that name, and fails on it.
    let place = tempfile::tempdir().unwrap();
    std::fs::write(place.path().join("libibverbs.so.1"), "").unwrap();
    let without =
        |flags| Job::start(launcher(flags).args(this_test()).env("LD_LIBRARY_PATH", place.path()));
    without("-n 2 --driver verbs").end().expect(1, "install rdma-core");
    without("-n 2 --fabric trusted").succeed();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn four_ranks_trade_messages_of_every_size() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 12, 1 << 20)?;
        assert_eq!(endpoint.driver(other(endpoint))?, Driver::Verbs);
        assert!(endpoint.net_counters().rdma.posts > 12);
        assert!(endpoint.lanes(other(endpoint))?.unwrap().streams.is_empty());
        Ok(())
    });
    for flags in ["--rdma-ports rxe0,rxe2", "--rdma-ports rxe0 --rdma-ring on --spin-us 0"] {
        Job::of_this_test(&format!("-n 4 --driver verbs {flags}")).succeed();
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn four_ranks_take_part_in_group_operations() {
    as_rank(|endpoint| {
        let (world, own) = (endpoint.world(), endpoint.rank().0);
        for len in [1, 500, 400_000] {
            let part = |rank: u32| (0..len).map(move |index| index * 7 + rank);
            world.barrier()?;
            let mut sum: Vec<_> = part(own).collect();
            world.allreduce_in_place(unisono::group::Op::Sum, &mut sum)?;
            assert!(sum.into_iter().eq((0..len).map(|index| index * 28 + 6)));
            let mut data: Vec<_> = part(own).collect();
            world.broadcast(2, &mut data)?;
            assert!(data.into_iter().eq(part(2)));
            let mut all = vec![0; 4 * len as usize];
            world.allgather(&part(own).collect::<Vec<_>>(), &mut all)?;
            assert!(all.into_iter().eq((0..4).flat_map(part)));
        }
        // The ranks share a host, and yet it all went by RDMA.
        let counters = endpoint.net_counters().rdma;
        assert!(world.report().paths.board == 0 && counters.bytes_read > 0, "{counters:?}");
        Ok(())
    });
    Job::of_this_test(&format!("-n 4 {VERBS}")).succeed();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn an_mpi_program_passes_its_own_checks() {
    let program = std::env::var("UNISONO_TEST_MPI_PROGRAM").expect("scripts/test-verbs builds it");
    let sent = || shell("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts");
    let before = sent();
    let ended = Job::start(launcher(&format!("-n 2 {VERBS}")).arg(program)).succeed();
    assert_eq!(ended.out, "passed\n".repeat(2));
    assert_ne!(sent(), before);
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_killed_peer_is_named_in_mid_transfer() {
    as_rank(|endpoint| {
        let mut buffer = payload(1, 2 << 20);
        connect(endpoint, 1)?;
        if endpoint.rank() == Rank(1) {
            println!("pid {}", std::process::id());
        }
        let rank = endpoint.rank().0;
        let talk = |_| match rank {
            0 | 3 => endpoint.send(if rank == 0 { 1 } else { 2 }, 1, &buffer),
            1 => endpoint.recv(0, 1, &mut buffer).and_then(|_| endpoint.send(2, 2, &buffer)),
            _ => endpoint.recv(1, 2, &mut buffer).map(|_| assert!(buffer == payload(1, 2 << 20))),
        };
        match (0..10_000).try_for_each(talk) {
            Err(Error::PeerGone { rank: Rank(1), .. }) => println!("told"),
            // Rank 3's offer waits until rank 2 closes.
            result => assert!(rank == 3 && result.is_err(), "{result:?}"),
        }
        Ok(())
    });
    let mut job = Job::of_this_test(&format!("-n 4 {VERBS}"));
    let victim = job.next_pid();
    std::thread::sleep(Duration::from_millis(300));
    send(victim, Signal::KILL);
    assert_eq!(job.end().expect(137, "was ended by signal 9").out.matches("told").count(), 2);
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_link_that_goes_down_under_frames_is_an_error_on_both_sides() {
    as_rank(|endpoint| {
        connect(endpoint, 1)?;
        println!("connected");
        let talk = |_| match endpoint.rank().0 {
            0 => endpoint.send(1, 1, &[0u8; 100]),
            _ => endpoint.recv(0, 1, &mut [0u8; 100]).map(drop),
        };
        println!("told {}", (0..10_000_000).try_for_each(talk).unwrap_err());
        Ok(())
    });
    let mut job = on_ports("--driver verbs --host-timeout-s 4", ["rxe2", "rxe3"]);
    (0..2).for_each(|_| drop(job.next_line("connected")));
    let _cut = Cut::new("v3");
    for _ in 0..2 {
        let error = job.next_line("told");
        assert!(error.contains("RDMA failed, from rxe"), "{error}");
    }
    job.succeed();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn reads_move_to_the_other_rail_when_their_link_goes_down() {
    as_rank(|endpoint| {
        connect(endpoint, 2)?;
        println!("connected");
        let (mut rounds_left, before) = ([3], endpoint.net_counters().rdma);
        for round in 0.. {
            if endpoint.rank() == Rank(0) {
                endpoint.send(1, 1, &payload(round, 1 << 20))?;
                endpoint.recv(1, 2, &mut rounds_left)?;
            } else {
                assert!(endpoint.recv_vec::<u8>(0, 1)?.1 == payload(round, 1 << 20));
                let counters = endpoint.net_counters().rdma;
                assert_eq!(counters.bytes_read - before.bytes_read, (round + 1) << 20);
                rounds_left[0] -= counters.rails_failed;
                endpoint.send(0, 2, &rounds_left)?;
            }
            if rounds_left == [0] {
                break;
            }
        }
        Ok(())
    });
    let mut job = on_ports("--driver verbs --host-timeout-s 4", ["rxe0,rxe2", "rxe0,rxe3"]);
    (0..2).for_each(|_| drop(job.next_line("connected")));
    let _cut = Cut::new("v2");
    job.end().expect(0, "going on without the RDMA rail from rxe3:1 to 198.19.1.1");
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_stopped_and_flooded_receiver_holds_its_senders_up_and_loses_nothing() {
    // Together the senders have credit for more packets than the receive queue has buffers.
    const SENDERS: u32 = 7;
    const COUNT: u64 = 60;
    as_rank(|endpoint| {
        let message = |from: Rank, round| payload(u64::from(from.0) * COUNT + round, 5000);
        if endpoint.rank() != Rank(0) {
            endpoint.send::<u8>(0, 0, &[])?;
            let (_, pid) = endpoint.recv_vec::<i32>(0, 0)?;
            eventually(|| state_of(Pid::from_raw(pid[0]).unwrap()).is_some_and(|it| it.0 == 'T'));
            println!("flooding");
            return (0..COUNT)
                .try_for_each(|round| endpoint.send(0, 1, &message(endpoint.rank(), round)));
        }
        (1..=SENDERS).try_for_each(|rank| endpoint.recv::<u8>(rank, 0, &mut []).map(drop))?;
        (1..=SENDERS).try_for_each(|rank| endpoint.send(rank, 0, &[std::process::id()]))?;
        println!("pid {}", std::process::id());
        send(rustix::process::getpid(), Signal::STOP);
        let mut next = [0; SENDERS as usize + 1];
        for _ in 0..COUNT * u64::from(SENDERS) {
            let (status, bytes) = endpoint.recv_vec::<u8>(Any, 1)?;
            assert!(bytes == message(status.source, next[status.source.index()]));
            next[status.source.index()] += 1;
        }
        Ok(())
    });
    let not_ready = || shell("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err");
    let before = not_ready();
    let mut job = Job::of_this_test(&format!("-n {} {VERBS} --host-timeout-s 4", SENDERS + 1));
    let receiver = job.next_pid();
    eventually(|| not_ready() != before);
    // For longer than a silent host is borne.
    std::thread::sleep(Duration::from_secs(5));
    send(receiver, Signal::CONT);
    job.succeed();
}

/// Maps fresh pages at `at`, or anywhere.
fn map(at: *mut u8) -> &'static mut [u8] {
    let flags = if at.is_null() { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
    // SAFETY: what was there is the caller's last mapping, which it uses no more.
    unsafe {
        let start = mm::mmap_anonymous(at.cast(), LONG, ProtFlags::READ | ProtFlags::WRITE, flags);
        std::slice::from_raw_parts_mut(start.unwrap().cast(), LONG)
    }
}

/// Forks a child that keeps the pages of the moment until this process ends.
fn fork_a_sleeper() {
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sleep(60);
            libc::_exit(0);
        }
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn no_stale_registration_serves_memory_that_was_unmapped_remapped_or_forked() {
    as_rank(|endpoint| {
        connect(endpoint, 1)?;
        let mut buffer = map(std::ptr::null_mut());
        for round in 0..8 {
            match round % 4 {
                1 => buffer = map(buffer.as_mut_ptr()),
                // SAFETY: the pages are ours, and read as zeros afterwards.
                2 => unsafe {
                    mm::madvise(buffer.as_mut_ptr().cast(), LONG, mm::Advice::LinuxDontNeed)
                        .unwrap()
                },
                3 => fork_a_sleeper(),
                _ => {}
            }
            let is_sender = endpoint.rank() == Rank(0);
            buffer.copy_from_slice(&payload(if is_sender { round } else { 99 }, LONG));
            endpoint.scope(|scope| {
                if is_sender {
                    scope.isend(1, 1, &*buffer).map(drop)?
                } else {
                    scope.irecv(0, 1, &mut *buffer).map(drop)?
                }
                // Also while the buffer is on loan.
                (round == 4).then(fork_a_sleeper);
                Ok(())
            })?;
            assert!(*buffer == payload(round, LONG));
        }
        let counters = endpoint.net_counters().rdma;
        assert_eq!(
            (counters.registrations, counters.bytes_read),
            (8, 8 * LONG as u64 * u64::from(endpoint.rank().0))
        );
        Ok(())
    });
    Job::of_this_test(&format!("-n 2 {VERBS}")).succeed();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn library_buffers_are_registered_once_and_a_cancelled_offer_is_unpinned() {
    as_rank(|endpoint| {
        connect(endpoint, 2)?;
        let before = endpoint.net_counters().rdma;
        for round in 0..10 {
            if endpoint.rank() == Rank(0) {
                let mut buffer = endpoint.alloc::<u8>(LONG)?;
                buffer.copy_from_slice(&payload(round, LONG));
                endpoint.send_buffer(1, 1, buffer)?;
            } else {
                assert!(*endpoint.recv_buffer::<u8>(0, 1)?.1 == payload(round, LONG));
            }
        }
        let counters = endpoint.net_counters().rdma;
        assert_eq!(
            (
                counters.registrations - before.registrations,
                counters.bytes_read - before.bytes_read
            ),
            (2, 10 * LONG as u64 * u64::from(endpoint.rank().0))
        );
        let pinned = memory_kib("VmPin");
        let unwanted = endpoint.isend(other(endpoint), 2, vec![1u8; LONG])?;
        assert!(memory_kib("VmPin") > pinned);
        endpoint.cancel(&unwanted);
        assert!(matches!(endpoint.wait(unwanted).unwrap_err().error, Error::Cancelled));
        assert_eq!(memory_kib("VmPin"), pinned);
        connect(endpoint, 2)
    });
    Job::of_this_test("-n 2 --driver verbs --rdma-ports rxe0,rxe2").succeed();
}

/// Runs a command line as an ordinary user, with so many KiB of lockable memory.
fn as_user(kib: u32, line: &str) -> Ended {
    let user = "setpriv --reuid 1001 --regid 1001 --clear-groups";
    let [binary, arguments @ ..] = &this_test()[..] else { unreachable!() };
    let text = format!(
        "mount -t tmpfs tmpfs /run; touch /run/unisono-bin /run/test
        mount --bind {LAUNCHER:?} /run/unisono-bin; mount --bind {binary:?} /run/test
        cd /; ulimit -l {kib}; UNISONO_DAEMON=off exec {user} /run/unisono-bin {}",
        line.replace("TEST", &format!("/run/test {}", arguments.join(" ")))
    );
    Job::start(Command::new("unshare").args(["--mount", "sh", "-ec", &text])).end()
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn too_little_lockable_memory_names_the_limit_the_need_and_the_fix() {
    as_rank(|endpoint| {
        connect(endpoint, 1)?;
        let sent = endpoint.isend(other(endpoint), 1, payload(1, 2 << 20))?;
        assert!(endpoint.recv_vec::<u8>(other(endpoint), 1)?.1 == payload(1, 2 << 20));
        Ok(endpoint.wait(sent).map(drop)?)
    });
    let run = format!("run -n 2 {VERBS} TEST");
    as_user(64, &run).expect(1, "is 64 KiB, and 2048 KiB are needed: set `ulimit -l unlimited`");
    let copied = as_user(3000, &run).expect(0, "copying long messages, not reading them by RDMA");
    assert!(copied.err.contains("is 3000 KiB, and 4096 KiB are needed"), "{}", copied.err);
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn doctor_tries_each_port_and_a_device_that_cannot_be_opened_blocks_no_other() {
    as_rank(|endpoint| connect(endpoint, 1));
    let _cut = Cut::new("v3");
    shell("chmod 600 /dev/infiniband/uverbs0");
    let (job, doctor) = (as_user(8192, "run -n 2 --driver verbs TEST"), as_user(8192, "doctor"));
    shell("chmod 666 /dev/infiniband/uverbs0");
    job.expect(0, "");
    locked_down::expect_findings(
        &doctor.out,
        &[
            ("no  verbs rxe0", "/dev/infiniband/uverbs0: Permission denied"),
            ("ok  verbs rxe1:1", "RoCE v2, 198.19.0.2, MTU 4096, partition 0xffff: two ranks"),
            ("ok  verbs rxe1:1", "`--fabric trusted`"),
            ("no  verbs rxe3:1", "not active"),
            ("no  memlock", "2048 KiB a port"),
        ],
    );
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn status_shows_the_lane_and_the_ports() {
    as_rank(|endpoint| {
        connect(endpoint, 1)?;
        println!("connected");
        endpoint.recv::<u8>(other(endpoint), 1, &mut []).map(drop)
    });
    let mut job = Job::of_this_test(&format!("-n 2 {VERBS}"));
    job.next_line("connected");
    let expected = ["verbs:1", "verbs:0", "rank 0-1: RDMA on rxe0:1"];
    eventually(|| {
        let table = shell(&format!("{LAUNCHER:?} status --daemon off"));
        expected.iter().all(|words| table.contains(words))
    });
    let json = shell(&format!("{LAUNCHER:?} status --daemon off --json"));
    let status: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(
        status["jobs"][0]["ranks"][0]["report"]["rdma"]["counters"]["posts"].as_u64() > Some(0)
    );
    job.signal(Signal::TERM);
    job.end();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn between_hosts_verbs_is_chosen_only_on_a_trusted_fabric_that_reaches_the_peer() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 4, 1 << 20)?;
        let drivers = endpoint.ranks().map(|rank| endpoint.driver(rank).unwrap().to_string());
        println!("{}: {}", endpoint.rank(), drivers.collect::<Vec<_>>().join(" "));
        Ok(())
    });
    let Some(rsh) = among_hosts("pair") else { return };
    let hosts = across(&rsh, 2);
    let passed = Job::of_this_test(&format!("-n 4 {hosts}")).succeed();
    assert!(!passed.out.contains("verbs"), "{passed:?}");
    assert_eq!(passed.err.matches("`--fabric trusted`").count(), 1, "{passed:?}");
    let trusted =
        Job::of_this_test(&format!("-n 4 {hosts} --fabric trusted --rdma-ports rxe0")).succeed();
    assert!(
        trusted.out.contains("0: shm shm verbs verbs") && !trusted.err.contains("using"),
        "{trusted:?}"
    );
    // No cable joins these two.
    let apart =
        |flags| on_ports(&format!("{hosts} --host-timeout-s 4 {flags}"), ["rxe0", "rxe3"]).end();
    let moved = apart("--fabric trusted").expect(0, "using udp and tcp, not verbs, for some peers");
    assert!(moved.out.contains("0: shm udp"), "{moved:?}");
    apart("--driver verbs").expect(1, "no RDMA port reaches it: rxe");
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_segment_is_read_and_written_by_the_device_until_it_is_dropped() {
    use unisono::segment::{Fault, Path};
    as_rank(|endpoint| {
        let is_owner = endpoint.rank() == Rank(0);
        let path = crate::segments::share_a_segment(endpoint, 20, LONG)?;
        assert_eq!(path, if is_owner { Path::Direct } else { Path::Rdma });
        let counters = endpoint.net_counters().rdma;
        assert!(
            is_owner
                || counters.bytes_written > LONG as u64 && counters.bytes_read > 3 * LONG as u64
        );

        let (world, segments) = (endpoint.world(), endpoint.world().segments(16)?);
        let mut number = [0u64];
        while !is_owner && segments[0].path() != Path::Rdma {
            segments[0].get(0, &mut number)?;
        }
        // Short puts are copied, and wait for nothing.
        (0..200u64).try_for_each(|round| segments[0].put(0, &[round]))?;
        segments[0].get(0, &mut number)?;
        world.barrier()?;
        assert_eq!(segments[0].load::<u64>(0)?, 199);
        world.barrier()?;
        if is_owner {
            drop(segments);
        } else {
            // Accesses that cross the news must not fail the queue pair.
            let mut accesses = std::iter::repeat_with(|| segments[0].get(0, &mut number));
            let error = accesses.find_map(Result::err).unwrap();
            assert!(matches!(error, Error::Segment(fault) if *fault == Fault::Closed(Rank(0))));
        }
        world.barrier()?;
        assert_eq!(endpoint.net_counters().rdma.rails_failed, 0);
        Ok(())
    });
    Job::of_this_test(&format!("-n 3 {VERBS}")).succeed();
}
