//! Shared segments in jobs of processes: across hosts, by every path at once, and with ranks killed.

use crate::hosts::among_hosts;
use crate::network::{across, drop_on_bridge};
use crate::*;
use unisono::Error;
use unisono::segment::{Path, Segment};

fn open<'e>(endpoint: &'e Endpoint, name: &str, len: usize) -> Result<Segment<'e>> {
    match endpoint.rank() {
        Rank(0) => endpoint.create_segment(name, len),
        _ => endpoint.await_segment(name, Instant::now() + JOB_TIME_LIMIT),
    }
}

/// All ranks count in rank 0's segment by atomics and under a lock, and fill stripes of their own.
/// Returns this rank's path.
pub fn share_a_segment(endpoint: &Endpoint, rounds: u64, stripe: usize) -> Result<Path> {
    let (world, all) = (endpoint.world(), rounds * u64::from(endpoint.size()));
    let segment = open(endpoint, "shared", 24 + stripe * endpoint.size() as usize)?;
    let start = |rank: Rank| 24 + stripe * rank.index();
    world.barrier()?;
    let mut count = [0u64];
    for _ in 0..rounds {
        segment.fetch_add(0, 1u64)?;
        let _guard = segment.lock(8)?;
        segment.get(16, &mut count)?;
        segment.put(16, &[count[0] + 1])?;
    }
    segment.put(start(endpoint.rank()), &payload(endpoint.rank().0.into(), stripe))?;
    segment.flush()?;
    world.barrier()?;
    assert_eq!([segment.load::<u64>(0)?, segment.load(16)?], [all; 2]);
    let mut found = vec![0u8; stripe];
    for rank in endpoint.ranks() {
        segment.get(start(rank), &mut found)?;
        assert!(found == payload(rank.0.into(), stripe));
    }
    let path = segment.path();
    world.barrier().map(|()| path)
}

#[test]
fn ranks_on_the_owners_host_and_on_another_share_one_segment() {
    as_rank(|endpoint| {
        let is_near = endpoint.driver(0)? == unisono::Driver::Shm;
        let path = share_a_segment(endpoint, 200, 3 << 20)?;
        assert_eq!(path, if is_near { Path::Direct } else { Path::Messages });
        println!("{path:?}");
        Ok(())
    });
    let Some(rsh) = among_hosts("2") else { return };
    for percent in [0, 3] {
        drop_on_bridge(&format!("ip protocol udp numgen random mod 100 < {percent} drop"));
        let said = Job::of_this_test(&format!("-n 4 {}", across(&rsh, 2))).succeed().out;
        assert_eq!([said.matches("Direct").count(), said.matches("Messages").count()], [2, 2]);
    }
}

#[test]
fn a_killed_holder_leaves_its_lock_to_a_waiter_and_a_killed_owner_ends_the_waits() {
    as_rank(|endpoint| {
        let (world, segment) = (endpoint.world(), open(endpoint, "locks", 24)?);
        let rank = endpoint.rank().0;
        let _held = [8, 0].get(rank as usize).map(|&offset| segment.lock(offset)).transpose()?;
        world.barrier()?;
        let is_gone = |result, dead| matches!(result, Err(Error::PeerGone { rank, .. }) if rank == Rank(dead));
        match rank {
            0 | 1 => {
                for waiter in [2, 3].into_iter().filter(|_| rank == 0) {
                    endpoint.recv::<u8>(waiter, 0, &mut [])?;
                }
                // By then the others most likely wait, though it must work either way.
                std::thread::sleep(Duration::from_millis(20));
                send(rustix::process::getpid(), Signal::KILL);
            }
            _ => {
                match rank {
                    2 => assert_eq!(segment.lock(0)?.inherited_from(), Some(Rank(1))),
                    _ => assert!(is_gone(segment.semaphore(16)?.wait(), 1)),
                }
                endpoint.send::<u8>(0, 0, &[])?;
                assert!(is_gone(segment.lock(8).map(drop), 0));
                eventually(|| is_gone(segment.load::<u64>(0).map(drop), 0));
                println!("survived");
            }
        }
        Ok(())
    });
    for driver in ["shm", "udp"] {
        let ended = Job::of_this_test(&format!("-n 4 --keep-going --driver {driver}")).end();
        assert_eq!(ended.expect(137, "signal 9").out.matches("survived").count(), 2);
    }
}
