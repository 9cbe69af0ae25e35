use crate::*;
use std::sync::Arc;
use unisono::{Any, Label};

/// A search that was not constant in time would take hours here, far past the job's limit.
#[test]
fn a_million_unreceived_sends_take_little_memory_and_linear_time() {
    const COUNT: u64 = 1_000_000;
    as_rank(|endpoint| {
        let payloads: Vec<Arc<[u8]>> = (0..251).map(|seed| payload(seed, 1024).into()).collect();
        for order in ["last first", "any source, last first", "wildcard"] {
            if endpoint.rank() == Rank(0) {
                let send = |tag| endpoint.isend(1, tag, payloads[tag as usize % 251].clone());
                let sends: Vec<_> = (0..COUNT).map(send).collect::<Result<_, _>>()?;
                endpoint.send::<u8>(1, Label::new(1, 0), &[])?;
                sends.into_iter().try_for_each(|send| endpoint.wait(send).map(drop))?;
                endpoint.recv::<u8>(1, 0, &mut [])?;
                continue;
            }
            endpoint.recv::<u8>(0, Label::new(1, 0), &mut [])?;
            let resident = memory_kib("VmRSS");
            assert!(resident < 64 << 10, "{order}: {resident} KiB");
            // A thousand at a time, as each is a round trip.
            for batch in 0..COUNT / 1000 {
                let post = |number| {
                    let (tag, room) = (
                        if order == "wildcard" { number } else { COUNT - 1 - number },
                        vec![0u8; 1024],
                    );
                    let request = match order {
                        "last first" => endpoint.irecv(0, tag, room),
                        "wildcard" => endpoint.irecv(Any, Any, room),
                        _ => endpoint.irecv(Any, tag, room),
                    };
                    (tag, request.unwrap())
                };
                for (tag, request) in
                    (batch * 1000..batch * 1000 + 1000).map(post).collect::<Vec<_>>()
                {
                    let (status, bytes) = endpoint.wait(request)?;
                    assert!(status.tag.0 == tag && bytes == *payloads[tag as usize % 251]);
                }
            }
            endpoint.send::<u8>(0, 0, &[])?;
        }
        Ok(())
    });
    for driver in ["shm", "udp"] {
        Job::of_this_test(&format!("-n 2 --driver {driver}")).succeed();
    }
}

fn cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn a_long_wait_and_an_idle_endpoint_use_under_a_hundredth_of_a_core() {
    const WAIT: Duration = Duration::from_secs(3);
    as_rank(|endpoint| {
        all_to_all(endpoint, 1, 8)?;
        let before = cpu_time();
        if endpoint.rank() == Rank(0) {
            std::thread::sleep(WAIT);
            endpoint.send::<u8>(1, 0, &[])?;
        } else {
            endpoint.recv::<u8>(0, 0, &mut [])?;
        }
        assert!(cpu_time() - before < WAIT / 100, "{:?}", cpu_time() - before);
        Ok(())
    });
    let Some(rsh) = hosts::among_hosts("pair") else { return };
    let drivers = ["shm", "udp", &format!("xdp --hosts h1,h2 --rsh {rsh}")];
    for job in drivers.map(|driver| Job::of_this_test(&format!("-n 2 --driver {driver}"))) {
        job.succeed();
    }
}

/// A rank that spun away its time slice would use a millisecond or more for each lap.
#[test]
fn eight_ranks_on_two_cores_give_way_to_each_other() {
    const LAPS: u32 = 3000;
    as_rank(|endpoint| {
        let (rank, before) = (endpoint.rank().0, cpu_time());
        for lap in 0..LAPS {
            if rank != 0 || lap > 0 {
                endpoint.recv::<u8>((rank + 7) % 8, 0, &mut [])?;
            }
            if rank != 7 || lap + 1 < LAPS {
                endpoint.send::<u8>((rank + 1) % 8, 0, &[])?;
            }
        }
        let per_lap = (cpu_time() - before) / LAPS;
        assert!(per_lap < Duration::from_micros(200), "{per_lap:?}");
        Ok(())
    });
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut two = rustix::thread::CpuSet::new();
    (0..1024).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    rustix::thread::sched_setaffinity(None, &two).unwrap();
    Job::of_this_test("-n 8").succeed();
}

#[test]
fn a_host_takes_256_ranks_that_are_small_until_they_talk() {
    let own_memory = || memory_kib("RssAnon") + memory_kib("RssShmem");
    let before = own_memory();
    as_rank(|endpoint| {
        let library = own_memory() - before;
        assert!(library < 4 << 10, "{library} KiB");
        all_to_all(endpoint, 1, 100)
    });
    Job::of_this_test("-n 256").succeed();
}
