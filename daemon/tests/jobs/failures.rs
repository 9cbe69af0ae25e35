use crate::*;
use unisono::{Any, Error};

/// Rank 1 streams to rank 0 and takes a stream from rank 2, while rank 3 waits for anyone.
pub fn talk_until_rank_1_dies(endpoint: &mut Endpoint) -> Result<()> {
    let mut buffer = payload(1, 8 << 20);
    let rank = endpoint.rank().0;
    let mut talk = |round| -> Result<()> {
        match rank {
            0 => {
                buffer.fill(0);
                endpoint.recv(1, 0, &mut buffer)?;
                assert!(buffer == payload(1, 8 << 20));
            }
            1 => {
                endpoint.send(0, 0, &buffer)?;
                endpoint.recv(2, 0, &mut buffer)?;
                if round == 2 {
                    println!("pid {}", std::process::id());
                }
            }
            2 => endpoint.send(1, 0, &buffer)?,
            _ => _ = endpoint.recv(Any, Any, &mut buffer)?,
        }
        Ok(())
    };
    let error = (0..100_000).try_for_each(&mut talk).unwrap_err();
    assert!(matches!(error, Error::PeerGone { rank: Rank(1), .. }), "{error}");
    println!("told {}", unisono_drivers::now());
    Ok(())
}

pub fn kill_rank_1(flags: &str) {
    let mut job = Job::of_this_test(&format!("-n 4 {flags}"));
    let victim = job.next_pid();
    let killed_at = unisono_drivers::now();
    send(victim, Signal::KILL);
    for _ in 0..3 {
        let took = job.next_line("told").parse::<u64>().unwrap() - killed_at;
        assert!(took < 1_000_000_000, "{took} ns");
    }
    job.end().expect(137, "was ended by signal 9");
}

#[test]
fn a_rank_killed_in_mid_transfer_is_named_to_its_peers_within_a_second() {
    as_rank(talk_until_rank_1_dies);
    for flags in ["--bulk copy", "--bulk attach", "--driver udp"] {
        kill_rank_1(flags);
    }
}

#[test]
fn a_rank_stopped_for_30_seconds_is_not_dead() {
    as_rank(|endpoint| {
        all_to_all(endpoint, 5, 1 << 20)?;
        if endpoint.rank() == Rank(1) {
            println!("pid {}", std::process::id());
            send(rustix::process::getpid(), Signal::STOP);
        } else {
            // Long enough to be sure that rank 1 has stopped.
            std::thread::sleep(Duration::from_secs(2));
            let deadline = Instant::now() + Duration::from_millis(50);
            let sent =
                endpoint.send_until(1, unisono::Label::new(1, 0), &payload(0, 1 << 20), deadline);
            assert!(
                matches!(sent, Err(Error::TimedOut))
                    && deadline.elapsed() < Duration::from_secs(20)
            );
        }
        all_to_all(endpoint, 50, 1 << 20)
    });
    let Some(rsh) = hosts::among_hosts("pair") else { return };
    // Rank 0 reaches it through shared memory, and rank 2 through AF_XDP.
    let mut job = Job::of_this_test(&format!("-n 3 --hosts h1,h2 --rsh {rsh}"));
    let stopped = job.next_pid();
    std::thread::sleep(Duration::from_secs(30));
    assert_eq!(state_of(stopped).unwrap().0, 'T');
    send(stopped, Signal::CONT);
    job.succeed();
}

#[test]
fn sends_survive_an_exit_that_skips_the_endpoints_drop() {
    as_rank(|endpoint| {
        if endpoint.rank() == Rank(0) {
            (0..3000u32).try_for_each(|number| endpoint.send(1, 0, &[number]))?;
            std::process::exit(0);
        }
        (0..3000)
            .for_each(|number| assert_eq!(endpoint.recv_vec::<u32>(Any, 0).unwrap().1, [number]));
        Ok(())
    });
    for driver in ["shm", "udp"] {
        Job::of_this_test(&format!("-n 2 --driver {driver}")).succeed();
    }
}

/// Makes these system calls fail in this thread and those it starts.
pub fn deny(calls: &[libc::c_long]) {
    let op = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(op(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        filter.push(op(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    filter.push(op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

#[test]
fn large_messages_arrive_where_cross_memory_attach_and_membarrier_are_denied() {
    if std::env::var_os("UNISONO_RANK").is_some() {
        deny(&[libc::SYS_process_vm_readv, libc::SYS_membarrier]);
    }
    as_rank(|endpoint| {
        all_to_all(endpoint, 40, 16 << 20)?;
        if endpoint.rank() == Rank(1) {
            assert!(endpoint.recv_vec::<u8>(0, 0)?.1 == payload(0, 1 << 20));
            return Ok(());
        }
        // Only the keeper can serve this.
        let data: std::sync::Arc<[u8]> = payload(0, 1 << 20).into();
        drop(endpoint.isend(1, 0, data.clone())?);
        eventually(|| std::sync::Arc::strong_count(&data) == 1);
        Ok(())
    });
    for bulk in ["auto", "attach"] {
        Job::of_this_test(&format!("-n 2 --bulk {bulk}")).succeed();
    }
}

#[test]
fn running_out_of_descriptors_is_an_error_that_says_so() {
    as_rank(|endpoint| {
        if endpoint.rank() == Rank(1) {
            std::thread::sleep(Duration::from_millis(300));
            return endpoint.ssend(0, 0, &[1u8]).or(Ok(()));
        }
        let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        limit.current = Some(64);
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let _hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        endpoint.recv(1, 1, &mut [0u8]).map(drop)
    });
    Job::of_this_test("-n 2").end().expect(1, "raise `ulimit -n`");
}
