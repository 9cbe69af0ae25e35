use crate::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use unisono::{Any, Error, Failed, Tag};

#[test]
fn both_ranks_can_send_before_they_receive_in_a_scope() {
    on_each_driver(2, |endpoint| {
        let other = 1 - endpoint.rank().0;
        let (outgoing, mut incoming) = (SIZES.map(payload), SIZES.map(|len| vec![0; len]));
        endpoint.scope(|scope| {
            outgoing.iter().try_for_each(|data| scope.isend(other, 0, data).map(drop))?;
            incoming
                .iter_mut()
                .try_for_each(|room| scope.irecv(other, 0, room).map(std::mem::forget))
        })?;
        assert!(incoming == outgoing);
        Ok(())
    });
}

#[test]
fn receives_match_in_the_order_posted_and_before_a_blocking_one() {
    pair(
        |endpoint| {
            meet(endpoint)?;
            (0..4u8).try_for_each(|number| endpoint.send(1, 9, &[number]))
        },
        |endpoint| {
            let room = || vec![9u8];
            let posted = [
                endpoint.irecv(Any, 9, room())?,
                endpoint.irecv(0, 9, room())?,
                endpoint.irecv(0, Any, room())?,
            ];
            meet(endpoint)?;
            assert_eq!(endpoint.recv_vec::<u8>(0, 9)?.1, [3]);
            assert!(endpoint.wait_all(posted)?.into_iter().map(|(_, room)| room[0]).eq(0..3));
            Ok(())
        },
    );
}

#[test]
fn wait_any_returns_the_request_that_has_ended() {
    pair(
        |endpoint| {
            [2, 0, 1].into_iter().try_for_each(|tag| {
                meet(endpoint)?;
                endpoint.send(1, tag, &[0u8])
            })
        },
        |endpoint| {
            let mut posted: Vec<_> =
                (0..3).map(|tag| endpoint.irecv(0, tag, vec![1u8]).unwrap()).collect();
            for tag in [2, 0, 1] {
                assert!(matches!(endpoint.wait_any_until(&posted, soon()), Err(Error::TimedOut)));
                assert!(!endpoint.test(&posted[0]));
                meet(endpoint)?;
                let done = posted.swap_remove(endpoint.wait_any(&posted).unwrap());
                assert!(endpoint.test(&done));
                assert_eq!(endpoint.wait(done)?.0.tag, Tag(tag));
            }
            assert_eq!(endpoint.wait_any(&posted), None);
            Ok(())
        },
    );
}

#[test]
fn a_synchronous_send_ends_only_once_it_is_matched() {
    pair(
        |endpoint| {
            let sends = [0, 8, 50_000].map(|len| endpoint.issend(1, 1, payload(len)).unwrap());
            meet(endpoint)?;
            assert!(matches!(endpoint.wait_any_until(&sends, soon()), Err(Error::TimedOut)));
            meet(endpoint)?;
            Ok(endpoint.wait_all(sends).map(drop)?)
        },
        |endpoint| {
            meet(endpoint)?;
            endpoint.probe(0, 1)?;
            meet(endpoint)?;
            [0, 8, 50_000]
                .into_iter()
                .for_each(|len| assert!(endpoint.recv_vec::<u8>(0, 1).unwrap().1 == payload(len)));
            Ok(())
        },
    );
}

#[test]
fn a_cancelled_request_returns_its_buffer_and_moves_no_message() {
    pair(
        |endpoint| {
            for len in SIZES {
                let send = endpoint.issend(1, 1, payload(len))?;
                endpoint.cancel(&send);
                endpoint.cancel(&send);
                assert!(
                    matches!(endpoint.wait(send), Err(Failed { error: Error::Cancelled, buffer }) if buffer.len() == len)
                );
            }
            meet(endpoint)?;
            let too_late = endpoint.issend(1, 1, vec![7u8])?;
            meet(endpoint)?;
            meet(endpoint)?;
            endpoint.cancel(&too_late);
            Ok(endpoint.wait(too_late).map(drop)?)
        },
        |endpoint| {
            let receive = endpoint.irecv(0, 2, vec![3u8])?;
            endpoint.cancel(&receive);
            assert!(
                matches!(endpoint.wait(receive), Err(Failed { error: Error::Cancelled, buffer }) if buffer == [3])
            );
            meet(endpoint)?;
            meet(endpoint)?;
            assert_eq!(endpoint.recv_vec::<u8>(0, Any)?.1, [7]);
            meet(endpoint)
        },
    );
}

#[test]
fn a_dropped_send_is_delivered_and_then_frees_its_buffer() {
    pair(
        |endpoint| {
            let shared: Arc<[u8]> = payload(1 << 20).into();
            drop(endpoint.isend(1, 1, shared.clone())?);
            std::mem::forget(endpoint.isend(1, 1, payload(1 << 20))?);
            let elsewhere = endpoint.isend(1, 1, payload(1 << 20))?;
            std::thread::spawn(|| drop(elsewhere)).join().unwrap();
            // Were the buffers freed, these would overwrite them.
            let _churn = vec![vec![0xffu8; 1 << 20]; 8];
            meet(endpoint)?;
            assert_eq!(Arc::strong_count(&shared), 2);
            meet(endpoint)?;
            meet(endpoint)?;
            assert_eq!(Arc::strong_count(&shared), 1);
            Ok(())
        },
        |endpoint| {
            meet(endpoint)?;
            meet(endpoint)?;
            (0..3).for_each(|_| {
                assert!(endpoint.recv_vec::<u8>(0, 1).unwrap().1 == payload(1 << 20))
            });
            meet(endpoint)
        },
    );
}

#[test]
fn a_dropped_receive_takes_no_message_and_a_forgotten_one_is_harmless() {
    pair(
        |endpoint| {
            meet(endpoint)?;
            endpoint.send(1, 2, &payload(1 << 20))?;
            endpoint.send(1, 1, &[5u8])
        },
        |endpoint| {
            drop(endpoint.irecv(0, 1, vec![0u8])?);
            std::mem::forget(endpoint.irecv(0, 2, vec![0u8; 1 << 20])?);
            std::mem::forget(endpoint.irecv(0, 3, vec![0u8])?);
            let bystander = vec![1u8; 1 << 20];
            meet(endpoint)?;
            assert_eq!(endpoint.recv_vec::<u8>(0, 1)?.1, [5]);
            assert!(bystander.iter().all(|&byte| byte == 1));
            Ok(())
        },
    );
}

#[test]
fn a_request_may_outlive_its_endpoint() -> Result<()> {
    let endpoint = unisono::init()?;
    let requests = [endpoint.irecv(0, 1, vec![0u8])?, endpoint.issend(0, 2, vec![0u8; 1 << 20])?];
    drop(endpoint);
    let other = unisono::init()?;
    assert!(catch_unwind(AssertUnwindSafe(|| other.test(&requests[0]))).is_err());
    drop(requests);
    other.send(0, 1, &[1u8])?;
    assert_eq!(other.recv_vec::<u8>(0, 1)?.1, [1]);
    Ok(())
}

#[test]
fn a_scope_that_fails_or_panics_releases_its_slices() {
    pair(
        |endpoint| {
            let (data, mut room) = (payload(1 << 20), [0u8; 4]);
            let mut leave_early = |by_panic: bool| {
                endpoint.scope(|scope| {
                    std::mem::forget(scope.irecv(1, 1, &mut room)?);
                    std::mem::forget(scope.isend(1, 2, &data)?);
                    assert!(!by_panic);
                    scope.isend(7, 0, &data).map(drop)
                })
            };
            assert!(matches!(leave_early(false), Err(Error::NoSuchRank { .. })));
            assert!(catch_unwind(AssertUnwindSafe(|| leave_early(true))).is_err());
            meet(endpoint)?;
            assert_eq!((endpoint.recv_vec::<u8>(1, 1)?.1, room), (vec![1; 4], [0; 4]));
            let failed = endpoint.scope(|scope| {
                scope.isend(1, 2, &data)?;
                scope.irecv(1, 3, &mut room).map(drop)
            });
            assert!(matches!(failed, Err(Error::TooLong { .. })), "{failed:?}");
            meet(endpoint)?;
            meet(endpoint)
        },
        |endpoint| {
            meet(endpoint)?;
            endpoint.send(0, 1, &[1u8; 4])?;
            endpoint.send(0, 3, &[1u8; 5])?;
            meet(endpoint)?;
            assert_eq!(endpoint.try_probe(0, 2)?, None);
            meet(endpoint)
        },
    );
}

#[test]
fn showing_a_request_does_not_read_the_buffer_that_is_being_filled() {
    unisono::testing::run(1, |endpoint| {
        let request = endpoint.irecv(0, 0, vec![123_456_789_123u64; 4])?;
        assert!(!format!("{request:?}").contains("123456789123"));
        Ok(())
    });
}
