//! Futures, shared endpoints and the poller.

use super::{SIZES, late, meet, pair, payload, soon, with_driver};
use rustix::event::{Timespec, epoll};
use std::os::fd::AsFd;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use tokio::io::unix::AsyncFd;
use unisono::future::{Poller, block_on_until};
use unisono::group::{Call, Op, Operator};
use unisono::settings::Bulk;
use unisono::testing::{run, run_with};
use unisono::{Any, Driver, Endpoint, Error, Rank, Result, Settings, SharedEndpoint};

/// A lost wake-up fails the test, and does not hang it.
pub fn finish<F: Future>(future: F) -> F::Output {
    block_on_until(future, late()).expect("the future was never woken")
}

pub fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Each driver, with futures that spin first and with futures that sleep at once.
pub fn each_way() -> impl Iterator<Item = Settings> {
    [Driver::Shm, Driver::Udp].into_iter().flat_map(|driver| {
        let mut sleepy = with_driver(driver);
        sleepy.spin = Some(Duration::ZERO);
        [with_driver(driver), sleepy]
    })
}

pub fn tokio() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// Keeps the endpoint, and so its keeper, still between two meetings at `barrier`.
pub fn stand_still(endpoint: &mut Endpoint, barrier: &Barrier) -> Result<()> {
    let own = endpoint.rank();
    endpoint.send(own, 98, &[0u8])?;
    endpoint.recv_with(own, 98, |_, _: &[u8]| _ = (barrier.wait(), barrier.wait()))
}

#[derive(Default)]
struct Wakes(AtomicU32);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Wakes {
    /// Polls `future` until it is pending and has not asked for another poll.
    fn lull<F: Future>(mut future: Pin<&mut F>) -> Arc<Self> {
        loop {
            let wakes = Arc::<Self>::default();
            let waker = wakes.clone().into();
            assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            std::thread::sleep(Duration::from_micros(100));
            if wakes.0.load(Relaxed) == 0 {
                return wakes;
            }
        }
    }

    fn await_one(&self) {
        let deadline = late();
        while self.0.load(Relaxed) == 0 {
            assert!(Instant::now() < deadline, "the future was never woken");
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

#[test]
fn every_size_arrives_by_every_future() {
    let sizes = || SIZES.into_iter().filter(|&len| len <= 4 << 20);
    pair(
        |endpoint| {
            sizes()
                .flat_map(|len| [len; 4])
                .try_for_each(|len| finish(endpoint.send_async(1, len as u64, &payload(len))))
        },
        |endpoint| {
            for len in sizes() {
                let (sent, mut room) = (payload(len), vec![0u8; len]);
                assert_eq!(finish(endpoint.probe_async(Any, Any))?.bytes, len);
                assert_eq!(finish(endpoint.recv_async(0, Any, &mut room))?.tag.0, len as u64);
                assert!(room == sent);
                assert!(finish(endpoint.recv_vec_async::<u8>(Any, Any))?.1 == sent);
                assert!(*finish(endpoint.recv_buffer_async::<u8>(0, Any))?.1 == *sent);
                let mut matched = finish(endpoint.mprobe_async(0, Any))?;
                room.fill(0);
                endpoint.recv_matched(&mut matched, &mut room)?;
                assert!(room == sent);
            }
            Ok(())
        },
    );
}

#[test]
fn a_misfit_stays_queued_and_a_bad_rank_is_named() {
    run(1, |endpoint| {
        endpoint.send(0, 0, &[1u8; 6])?;
        let short = finish(endpoint.recv_async(0, 0, &mut [0u8; 5]));
        assert!(matches!(short, Err(Error::TooLong { capacity: 5, .. })));
        let typed = finish(endpoint.recv_vec_async::<u32>(0, 0));
        assert!(matches!(typed, Err(Error::WrongType { element: 4, .. })));
        assert_eq!(finish(endpoint.recv_vec_async::<u16>(0, 0))?.1, [0x101; 3]);
        assert!(matches!(finish(endpoint.probe_async(7, 0)), Err(Error::NoSuchRank { .. })));
        assert!(matches!(finish(endpoint.send_async(7, 0, b"x")), Err(Error::NoSuchRank { .. })));
        Ok(())
    });
}

#[test]
fn a_long_send_to_no_rank_is_an_error_on_every_driver() {
    for settings in each_way() {
        run_with(2, &settings, |endpoint| {
            let sent = finish(endpoint.send_async(7, 0, &payload(1 << 20)));
            assert!(matches!(sent, Err(Error::NoSuchRank { .. })));
            Ok(())
        });
    }
}

/// Polls `future` a few times, and then drops or forgets it.
fn try_briefly<F: Future>(rng: &mut fastrand::Rng, future: F) -> Option<F::Output> {
    let mut future = Box::pin(future);
    let output = (0..rng.u32(1..4)).find_map(|_| match poll_once(future.as_mut()) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    });
    if rng.u32(..200) == 0 {
        std::mem::forget(future);
    }
    output
}

#[test]
fn a_cancelled_future_loses_no_message() {
    const MESSAGES: u64 = 600;
    let message = |number: u64| {
        let mut rng = fastrand::Rng::with_seed(number);
        payload(rng.usize(..700_000) >> rng.u32(..12))
    };
    for settings in each_way() {
        let cancelled = run_with(2, &settings, |endpoint| {
            let (mut rng, mut cancelled) = (fastrand::Rng::with_seed(endpoint.rank().0.into()), 0);
            for number in 0..MESSAGES {
                let sent = message(number);
                if endpoint.rank() == Rank(0) {
                    let result = try_briefly(&mut rng, endpoint.send_async(1, number, &sent));
                    cancelled += u32::from(result.transpose()?.is_none());
                    continue;
                }
                let mut room = vec![0u8; sent.len()];
                let status = loop {
                    let outcome = match rng.u32(..20) {
                        0 => Some(endpoint.recv(Any, Any, &mut room)),
                        1 => {
                            let request = endpoint.irecv(0, Any, std::mem::take(&mut room))?;
                            let (status, filled) = endpoint.wait(request)?;
                            room = filled;
                            Some(Ok(status))
                        }
                        2..10 => try_briefly(&mut rng, endpoint.recv_async(0, Any, &mut room)),
                        _ => try_briefly(&mut rng, endpoint.recv_vec_async(Any, Any))
                            .map(|result| result.map(|(status, bytes)| (status, room = bytes).0)),
                    };
                    match outcome {
                        Some(status) => break status?,
                        None => cancelled += 1,
                    }
                };
                assert!(status.tag.0 == number && room == sent, "message {number}");
            }
            Ok(cancelled)
        });
        assert!(cancelled.iter().all(|&count| count > 0), "{cancelled:?}");
    }
}

#[test]
fn a_receive_dropped_in_mid_rendezvous_leaves_its_message_in_its_place() {
    const LONG: usize = 3 << 20;
    let barrier = Barrier::new(2);
    for (mut settings, ending) in each_way().zip(["recv", "irecv", "mprobe", "discard"]) {
        settings.bulk = Some(Bulk::Copy);
        run_with(2, &settings, |endpoint| {
            if endpoint.rank() == Rank(0) {
                endpoint.send(1, 1, b"before")?;
                let long = endpoint.isend(1, 2, payload(LONG))?;
                endpoint.send(1, 3, b"after")?;
                meet(endpoint)?;
                stand_still(endpoint, &barrier)?;
                endpoint.wait(long)?;
                return meet(endpoint);
            }
            meet(endpoint)?;
            barrier.wait();
            let mut room = vec![0u8; LONG];
            assert!(block_on_until(endpoint.recv_async(0, 2, &mut room), soon()).is_err());
            assert!(room.iter().all(|&byte| byte == 0));
            assert_eq!(endpoint.recv_vec::<u8>(0, Any)?.1, b"before");
            assert_eq!(endpoint.probe(0, Any)?.bytes, LONG);
            match ending {
                "irecv" => {
                    let request = endpoint.irecv(0, Any, room)?;
                    barrier.wait();
                    room = endpoint.wait(request)?.1;
                }
                "recv" => _ = (barrier.wait(), endpoint.recv(Any, Any, &mut room)?),
                _ => {
                    let matched = Some(endpoint.mprobe(0, Any)?).filter(|_| ending == "mprobe");
                    barrier.wait();
                    matched.map(|mut it| endpoint.recv_matched(&mut it, &mut room)).transpose()?;
                }
            }
            assert_eq!(room == payload(LONG), ending != "discard");
            assert_eq!(endpoint.recv_vec::<u8>(0, Any)?.1, b"after");
            // Closing would not wait for the rest of a message that was discarded.
            meet(endpoint)
        });
    }
}

#[test]
fn a_sender_that_dies_in_mid_rendezvous_fails_whoever_has_its_message() {
    let is_told = std::sync::atomic::AtomicBool::new(false);
    let barrier = Barrier::new(2);
    let mut settings = Settings::default();
    settings.bulk = Some(Bulk::Copy);
    let job = || {
        run_with(2, &settings, |endpoint| {
            if endpoint.rank() == Rank(0) {
                let _sends = [1, 2].map(|tag| endpoint.isend(1, tag, payload(3 << 20)));
                meet(endpoint)?;
                stand_still(endpoint, &barrier)?;
                std::panic::resume_unwind(Box::new("as planned"));
            }
            meet(endpoint)?;
            barrier.wait();
            for tag in [1, 2] {
                assert!(poll_once(pin!(endpoint.recv_vec_async::<u8>(0, tag))).is_pending());
            }
            let heir = endpoint.irecv(0, 1, vec![0u8; 3 << 20])?;
            barrier.wait();
            let outcomes = [
                endpoint.wait(heir).map(drop).map_err(Error::from),
                finish(endpoint.recv_vec_async::<u8>(0, 2)).map(drop),
            ];
            is_told.store(
                outcomes.iter().all(|it| matches!(it, Err(Error::PeerGone { .. }))),
                Relaxed,
            );
            Ok(())
        })
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)).is_err());
    assert!(is_told.into_inner());
}

#[test]
fn a_dropped_send_is_delivered_if_it_was_polled_and_else_not() {
    pair(
        |endpoint| {
            let mut bytes = payload(1 << 20);
            drop(endpoint.send_async(1, 1, &bytes));
            // The first takes so much credit that the others wait for their receives.
            let _ = poll_once(pin!(endpoint.send_async(1, 4, &bytes)));
            assert!(poll_once(pin!(endpoint.send_async(1, 2, &bytes))).is_pending());
            let mut forgotten = Box::pin(endpoint.send_async(1, 3, &bytes));
            assert!(poll_once(forgotten.as_mut()).is_pending());
            std::mem::forget(forgotten);
            bytes.fill(0);
            meet(endpoint)
        },
        |endpoint| {
            meet(endpoint)?;
            for tag in [4, 2, 3] {
                let (status, bytes) = endpoint.recv_vec::<u8>(0, Any)?;
                assert!(status.tag.0 == tag && bytes == payload(1 << 20));
            }
            Ok(())
        },
    );
}

#[test]
fn a_request_outlasts_the_future_that_borrows_it() {
    for settings in each_way() {
        run_with(2, &settings, |endpoint| {
            let other = 1 - endpoint.rank().0;
            let mut receive = endpoint.irecv(other, 0, vec![0u8; 1 << 20])?;
            assert!(block_on_until(endpoint.ready(&mut receive), soon()).is_err());
            meet(endpoint)?;
            let mut send = endpoint.issend(other, 0, payload(1 << 20))?;
            finish(async { tokio::join!(endpoint.ready(&mut send), endpoint.ready(&mut receive)) });
            assert!(endpoint.test(&send) && endpoint.wait(receive)?.1 == payload(1 << 20));
            Ok(())
        });
    }
}

#[test]
fn a_future_sleeps_until_its_message_or_its_peers_end() {
    let barrier = Barrier::new(2);
    for settings in each_way() {
        run_with(2, &settings, |endpoint| {
            meet(endpoint)?;
            if endpoint.rank() == Rank(0) {
                for tag in [2, 1] {
                    barrier.wait();
                    endpoint.send(1, tag, &[tag])?;
                }
                barrier.wait();
                return Ok(());
            }
            let mut first = pin!(endpoint.recv_vec_async::<u64>(0, 1));
            let wakes = Wakes::lull(first.as_mut());
            barrier.wait();
            std::thread::sleep(Duration::from_millis(30));
            assert_eq!(wakes.0.load(Relaxed), 0, "another tag has woken it");
            barrier.wait();
            wakes.await_one();
            assert_eq!(finish(first)?.1, [1]);
            let mut last = pin!(endpoint.probe_async(0, 3));
            let wakes = Wakes::lull(last.as_mut());
            barrier.wait();
            wakes.await_one();
            assert!(matches!(finish(last), Err(Error::PeerGone { rank: Rank(0), .. })));
            Ok(())
        });
    }
}

#[test]
fn a_lookout_that_is_never_polled_again_holds_up_no_other_future() {
    let barrier = Barrier::new(2);
    pair(
        |endpoint| (barrier.wait(), endpoint.send(1, 0, &[5u8])).1.and_then(|()| meet(endpoint)),
        |endpoint| {
            let mut wanted = pin!(endpoint.recv_vec_async::<u8>(0, 0));
            let mut neglected = [1, 2].map(|tag| Box::pin(endpoint.probe_async(0, tag)));
            neglected.iter_mut().for_each(|it| assert!(poll_once(it.as_mut()).is_pending()));
            let mut polls = 0;
            let counted = std::future::poll_fn(|context| {
                polls += 1;
                let poll = wanted.as_mut().poll(context);
                if polls == 1 {
                    // This takes its place as a lookout, and is neglected in turn.
                    let mut latest = Box::pin(endpoint.probe_async(0, 3));
                    assert!(poll_once(latest.as_mut()).is_pending());
                    std::mem::forget(latest);
                } else if polls == 2 {
                    barrier.wait();
                }
                poll
            });
            assert_eq!(finish(counted)?.1, [5]);
            meet(endpoint)
        },
    );
}

#[test]
fn a_flood_of_messages_starves_no_other_task() {
    run(1, |endpoint| {
        (0..1000).try_for_each(|_| endpoint.send(0, 0, &[0u8]))?;
        let flood = async {
            for _ in 0..1000 {
                endpoint.recv_async(0, 0, &mut [0u8]).await.unwrap();
            }
        };
        assert!(poll_once(pin!(flood)).is_pending());
        Ok(())
    });
}

#[test]
fn one_threads_wait_holds_up_no_other_threads_send() {
    for settings in each_way() {
        run_with(2, &settings, |endpoint| {
            if endpoint.rank() == Rank(1) {
                let sum =
                    (0..200).map(|_| endpoint.recv_vec::<u64>(0, 1).unwrap().1[0]).sum::<u64>();
                return endpoint.send(0, 2, &[sum]);
            }
            endpoint.share(|shared| {
                std::thread::scope(|threads| {
                    let waiter = threads.spawn(|| shared.recv_vec::<u64>(1, 2));
                    (0..200u64).try_for_each(|number| shared.send(1, 1, &[number]))?;
                    assert_eq!(waiter.join().unwrap()?.1, [19_900]);
                    Ok(())
                })
            })
        });
    }
}

/// Has the runtime's reactor wake the futures of `shared`.
pub fn drive(runtime: &tokio::runtime::Runtime, shared: &SharedEndpoint) -> Result<()> {
    let poller = Poller::new(shared.clone())?;
    runtime.spawn(async move {
        // SAFETY: it owns its descriptor.
        let descriptor = unsafe { AsyncFd::register(poller.as_fd().try_clone_to_owned().unwrap()) };
        let descriptor = descriptor.unwrap();
        poller.drive(|| async { descriptor.readable().await.map(|mut it| it.clear_ready()) }).await
    });
    Ok(())
}

#[test]
fn many_tasks_on_many_threads_each_get_their_own_messages() {
    for (settings, is_driven) in each_way().flat_map(|it| [(it.clone(), false), (it, true)]) {
        run_with(2, &settings, |endpoint| {
            endpoint.share(|shared| {
                let runtime = tokio();
                is_driven.then(|| drive(&runtime, shared)).transpose()?;
                let task = |tag: u64| {
                    let (shared, other) = (shared.clone(), 1 - shared.rank().0);
                    runtime.spawn(async move {
                        for round in 0..20 {
                            let sent =
                                payload(if round == tag { 300_000 } else { 9 + tag as usize });
                            let (_, (_, got)) = tokio::try_join!(
                                shared.send_async(other, tag, &sent),
                                shared.recv_vec_async::<u8>(other, tag)
                            )?;
                            assert!(got == sent);
                        }
                        Ok(())
                    })
                };
                let tasks: Vec<_> = (0..50).map(task).collect();
                tasks.into_iter().try_for_each(|task| finish(task).unwrap())
            })
        });
    }
}

#[test]
fn a_clone_that_outlives_its_loan_panics_when_used_and_not_when_dropped() {
    run(1, |endpoint| {
        let (clone, poller) = endpoint.share(|it| (it.clone(), Poller::new(it.clone())));
        drop(poller);
        let used = std::thread::spawn(move || clone.send(0, 0, b"x")).join();
        assert!(used.is_err() && endpoint.try_probe(0, 0)?.is_none());
        Ok(())
    });
}

#[test]
fn group_operations_are_futures_and_a_dropped_one_keeps_the_group_in_step() {
    for settings in each_way() {
        run_with(3, &settings, |endpoint| {
            let (own, world) = (u64::from(endpoint.rank().0), endpoint.world());
            let (mut untouched, mut sum, mut long) = ([7], [0], vec![own; 100_000]);
            drop(world.run_async(Call::allreduce(Op::Sum, &[100u64], &mut untouched)));
            let largest = Operator::new(u64::max);
            // The others go to sleep meanwhile.
            std::thread::sleep(Duration::from_millis(10 * own));
            finish(world.run_async(Call::allreduce_in_place(largest, &mut long)))?;
            std::thread::sleep(Duration::from_millis(10 * own));
            finish(world.run_async(Call::allreduce(Op::Sum, &[own], &mut sum)))?;
            assert!(untouched == [7] && sum == [3] && long.iter().all(|&it| it == 2));
            drop(world);
            endpoint.share(|shared| {
                let (runtime, world) = (tokio(), shared.world());
                let evens = world.derive(|world| world.split(Some(own as u32 % 2), 0))?.unwrap();
                let tasks = [world.duplicate(), evens].map(|group| {
                    runtime.spawn(async move {
                        let mut count = [0];
                        group
                            .run_async(Call::allreduce(Op::Sum, &[1], &mut count))
                            .await
                            .map(|()| count)
                    })
                });
                let [all, alike] = tasks.map(|task| finish(task).unwrap());
                assert_eq!((all?, alike?), ([3], [2 - own % 2]));
                world.run(Call::barrier())
            })
        });
    }
}

#[test]
fn an_epoll_loop_misses_no_message() {
    const ROUNDS: u64 = 400;
    for (settings, trigger) in each_way().zip([0, 1, 1, 0].map(|it| it == 1)) {
        run_with(2, &settings, |endpoint| {
            let mut rng = fastrand::Rng::with_seed(1);
            if endpoint.rank() == Rank(0) {
                return (0..ROUNDS).try_for_each(|round| {
                    std::thread::sleep(Duration::from_micros(rng.u64(..100)));
                    endpoint.send(1, rng.u64(..2), &[round])?;
                    endpoint.recv(1, 0, &mut [0u8]).map(drop)
                });
            }
            let (mut poller, set) =
                (Poller::new(&*endpoint)?, epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
            assert!(matches!(Poller::new(&*endpoint), Err(Error::BadCall(_))));
            let edge = if trigger { epoll::EventFlags::ET } else { epoll::EventFlags::empty() };
            epoll::add(&set, &poller, epoll::EventData::new_u64(0), epoll::EventFlags::IN | edge)
                .unwrap();
            let (mut next, mut sleeps, mut room) = (0, 0, [0u64]);
            while next < ROUNDS {
                for tag in [0, 1] {
                    while next < ROUNDS && endpoint.try_recv(0, tag, &mut room)?.is_some() {
                        assert_eq!(room, [next]);
                        next += 1;
                        endpoint.send(0, 0, &[0u8])?;
                    }
                }
                if let Some(_armed) = poller.arm().filter(|_| next < ROUNDS) {
                    let mut events = [std::mem::MaybeUninit::uninit()];
                    let limit = Timespec { tv_sec: 30, tv_nsec: 0 };
                    assert_eq!(epoll::wait(&set, &mut events, Some(&limit)).unwrap().0.len(), 1);
                    sleeps += 1;
                }
            }
            assert!(sleeps > 0);
            Ok(())
        });
    }
}

#[test]
fn a_poller_stays_readable_for_a_message_that_somebody_else_took_in() {
    use rustix::event::{PollFd, PollFlags, poll};
    let barrier = Barrier::new(2);
    pair(
        |endpoint| {
            for tag in [1, 2] {
                barrier.wait();
                endpoint.send(1, tag, &[0u8])?;
            }
            meet(endpoint)
        },
        |endpoint| {
            let mut poller = Poller::new(&*endpoint)?;
            for tag in [1, 2] {
                while poller.arm().is_none() {}
                if let Some(armed) = poller.arm() {
                    barrier.wait();
                    // First the keeper takes it in, and then a call of the program's.
                    match tag {
                        1 => std::thread::sleep(Duration::from_millis(60)),
                        _ => _ = endpoint.probe(0, tag)?,
                    }
                    let ready =
                        poll(&mut [PollFd::new(&armed, PollFlags::IN)], Some(&Timespec::default()));
                    assert_eq!(ready, Ok(1));
                } else {
                    barrier.wait();
                }
                endpoint.probe(0, tag)?;
                assert!(poller.arm().is_none(), "it has not told of the message");
            }
            meet(endpoint)
        },
    );
}
