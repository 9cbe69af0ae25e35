use crate::*;
use unisono::{Any, Error, Failed, Gone, testing};

#[test]
fn a_short_buffer_or_wrong_type_is_an_error_that_loses_nothing() {
    pair(
        |endpoint| {
            for len in [9, 50_001, 1_000_001] {
                meet(endpoint)?;
                endpoint.send(1, 1, &payload(len))?;
            }
            Ok(())
        },
        |endpoint| {
            for len in [9, 50_001, 1_000_001] {
                let posted = endpoint.irecv(0, 1, vec![0u8; len - 1])?;
                meet(endpoint)?;
                let Err(Failed { error, buffer }) = endpoint.wait(posted) else {
                    panic!("it fitted")
                };
                assert!(
                    error.to_string().contains(&format!("rank 0 with tag 1 holds {len} bytes")),
                    "{error}"
                );
                assert!(buffer.iter().all(|&byte| byte == 0));
                assert!(matches!(
                    endpoint.recv(0, 1, &mut [0u8; 8]),
                    Err(Error::TooLong { capacity: 8, .. })
                ));
                assert!(matches!(
                    endpoint.recv(0, 1, &mut vec![0u32; len]),
                    Err(Error::WrongType { element: 4, .. })
                ));
                assert!(matches!(endpoint.recv_buffer::<u64>(0, 1), Err(Error::WrongType { .. })));
                assert!(matches!(
                    endpoint.recv_with(0, 1, |_, _: &[u16]| ()),
                    Err(Error::WrongType { .. })
                ));
                assert!(endpoint.recv_vec::<u8>(0, 1)?.1 == payload(len));
            }
            Ok(())
        },
    );
}

#[test]
fn a_bad_rank_or_size_is_an_error_and_the_endpoint_stays_usable() {
    on_each_driver(2, |endpoint| {
        let errors = [
            endpoint.send(2, 0, &[0u8]).unwrap_err(),
            endpoint.ssend(2, 0, &[0u8]).unwrap_err(),
            endpoint.send_until(2, 0, &[0u8], soon()).unwrap_err(),
            endpoint.recv(2, 0, &mut [0u8]).unwrap_err(),
            endpoint.try_probe(2, 0).unwrap_err(),
            endpoint.isend(2, 0, vec![0u8]).unwrap_err().error,
            endpoint.irecv(2, 0, vec![0u8]).unwrap_err().error,
            endpoint.send_buffer(2, 0, endpoint.alloc::<u8>(1)?).unwrap_err().error,
            endpoint.send_with(2, 0, 1, |_: &mut [u8]| panic!("filled")).unwrap_err(),
            endpoint.driver(2).unwrap_err(),
        ];
        errors.iter().for_each(|error| {
            assert_eq!(error.to_string(), "there is no rank 2: this job has ranks 0 to 1")
        });
        assert!([usize::MAX, 1 << 57].iter().all(|&len| endpoint.alloc::<u64>(len).is_err()));
        meet(endpoint)
    });
}

#[test]
fn past_the_cap_a_send_is_an_error_that_names_it() {
    let mut settings = Settings::default();
    settings.max_unmatched = 100;
    testing::run_with(2, &settings, |endpoint| {
        if endpoint.rank() == Rank(1) {
            endpoint.probe(0, 99)?;
            return (0..102).try_for_each(|_| endpoint.recv::<u8>(0, Any, &mut []).map(drop));
        }
        let mut sends: Vec<_> =
            (0..99).map(|_| endpoint.issend(1, 0, Vec::<u8>::new()).unwrap()).collect();
        sends.push(endpoint.issend(1, 1, Vec::new())?);
        let error = endpoint.issend(1, 0, Vec::<u8>::new()).unwrap_err().error;
        assert!(
            error.to_string().starts_with("100 sends to rank 1")
                && error.to_string().contains("UNISONO_MAX_UNMATCHED")
        );
        // A short send that leaves at once is not held against the limit, in any form.
        unisono::future::block_on(endpoint.send_async::<u8>(1, 98, &[]))?;
        endpoint.send::<u8>(1, 99, &[])?;
        Ok(endpoint.wait_all(sends).map(drop)?)
    });
}

#[test]
fn a_closed_peers_messages_can_be_received_and_then_it_is_an_error() {
    pair(
        |endpoint| (0..2000u32).try_for_each(|number| endpoint.send(1, 1, &[number])),
        |endpoint| {
            let unanswered = endpoint.isend(0, 5, payload(1 << 20));
            let error = endpoint.recv(0, 2, &mut [0u8]).unwrap_err();
            assert!(
                matches!(
                    error,
                    Error::PeerGone { rank: Rank(0), cause: Gone::Closed | Gone::Disconnected }
                ),
                "{error}"
            );
            let unanswered =
                unanswered.and_then(|request| endpoint.wait(request)).unwrap_err().error;
            assert!(matches!(
                unanswered,
                Error::Refused(Rank(0)) | Error::PeerGone { rank: Rank(0), .. }
            ));
            (0..2000).for_each(|number| {
                assert_eq!(endpoint.recv_vec::<u32>(Any, 1).unwrap().1, [number])
            });
            assert!(matches!(endpoint.send(0, 1, &[0u8]), Err(Error::PeerGone { .. })));
            assert!(matches!(endpoint.recv(Any, Any, &mut [0u8]), Err(Error::Deadlock)));
            Ok(())
        },
    );
}

#[test]
fn ranks_that_close_with_unreceived_sends_do_not_wait_for_each_other() {
    on_each_driver(3, |endpoint| {
        let sends = endpoint.ranks().map(|rank| endpoint.isend(rank, 0, payload(1 << 20)));
        assert!(sends.filter(Result::is_ok).count() >= 1);
        Ok(())
    });
}

#[test]
fn a_wait_that_only_this_rank_could_end_is_an_error() -> Result<()> {
    let endpoint = unisono::init()?;
    assert!(matches!(endpoint.recv(0, 0, &mut [0u8]), Err(Error::Deadlock)));
    assert!(matches!(endpoint.probe(Any, Any), Err(Error::Deadlock)));
    for len in [0, 100, 1 << 20] {
        assert!(matches!(endpoint.ssend(0, 0, &payload(len)), Err(Error::Deadlock)));
    }
    let posted = [endpoint.irecv(0, 0, vec![0u8])?];
    assert_eq!(endpoint.wait_any(&posted), Some(0));
    assert!(matches!(endpoint.wait_all(posted).unwrap_err().error, Error::Deadlock));
    let mut room = [0u8];
    assert!(matches!(
        endpoint.scope(|scope| scope.irecv(0, 0, &mut room).map(drop)),
        Err(Error::Deadlock)
    ));
    assert_eq!(endpoint.try_probe(Any, Any)?, None);
    Ok(())
}

#[test]
fn a_rank_that_panics_ends_the_others_waits_and_fails_the_test() {
    let told = std::sync::atomic::AtomicU32::new(0);
    let outcome = std::panic::catch_unwind(|| {
        testing::run(3, |endpoint| {
            assert!(endpoint.rank() != Rank(1), "the first failure");
            let error = endpoint.recv(Any, 0, &mut [0u8]).unwrap_err();
            if matches!(error, Error::PeerGone { rank: Rank(1), cause: Gone::Died }) {
                told.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            }
            Ok(())
        })
    });
    assert_eq!(outcome.unwrap_err().downcast_ref::<&str>(), Some(&"the first failure"));
    assert_eq!(told.into_inner(), 2);
}
