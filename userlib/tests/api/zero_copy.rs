use crate::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use unisono::{Buffer, testing};

fn filled(endpoint: &Endpoint, len: usize) -> Result<Buffer> {
    let mut buffer = endpoint.alloc(len)?;
    buffer.copy_from_slice(&payload(len));
    Ok(buffer)
}

#[test]
fn every_way_to_send_meets_every_way_to_receive() {
    let cases =
        || SIZES.into_iter().flat_map(|len| (0..16).map(move |ways| (len, ways / 4, ways % 4)));
    pair(
        |endpoint| {
            cases().try_for_each(|(len, way, _)| match way {
                0 => endpoint.send(1, 0, &payload(len)),
                1 => endpoint.send(1, 0, &filled(endpoint, len)?),
                2 => Ok(endpoint.send_buffer(1, 0, filled(endpoint, len)?)?),
                _ => endpoint.send_with(1, 0, len, |room| room.copy_from_slice(&payload(len))),
            })
        },
        |endpoint| {
            for (len, sent_by, way) in cases() {
                let received = match way {
                    0 => endpoint.recv_vec(0, 0)?.1,
                    1 => endpoint.recv_buffer(0, 0)?.1.to_vec(),
                    2 => endpoint.recv_with(0, 0, |_, bytes: &[u8]| bytes.to_vec())?,
                    _ => {
                        endpoint.wait(endpoint.irecv(0, 0, endpoint.alloc::<u8>(len)?)?)?.1.to_vec()
                    }
                };
                assert!(received == payload(len), "{len} {sent_by} {way}");
            }
            Ok(())
        },
    );
}

#[test]
fn a_buffer_passed_round_a_ring_comes_back_as_the_same_memory() {
    const WORDS: usize = 5 << 27;
    testing::run(3, |endpoint| {
        let (rank, next) = (endpoint.rank().0, (endpoint.rank().0 + 1) % 3);
        let mut buffer = if rank == 0 {
            endpoint.alloc::<u64>(WORDS)?
        } else {
            endpoint.recv_buffer(rank - 1, 0)?.1
        };
        let address = buffer.as_ptr();
        buffer[WORDS - 1 - rank as usize] = 10 + u64::from(rank);
        endpoint.send_buffer(next, 0, buffer)?;
        if rank == 0 {
            let (_, back) = endpoint.recv_buffer::<u64>(2, 0)?;
            assert_eq!((back.as_ptr(), &back[WORDS - 3..]), (address, &[12, 11, 10][..]));
        }
        Ok(())
    });
}

#[test]
fn a_fast_sender_is_held_back_and_reuses_its_buffers() {
    testing::run(2, |endpoint| {
        let mut addresses = std::collections::HashSet::new();
        for number in 0..5000u64 {
            if endpoint.rank() == Rank(0) {
                let mut buffer = endpoint.alloc::<u64>(1 << 17)?;
                buffer[0] = number;
                addresses.insert(buffer.as_ptr());
                endpoint.send_buffer(1, 0, buffer)?;
            } else {
                assert_eq!(endpoint.recv_buffer::<u64>(0, 0)?.1[0], number);
            }
        }
        assert!(addresses.len() <= 8, "{}", addresses.len());
        Ok(())
    });
}

#[test]
fn a_buffer_outlives_both_endpoints() {
    let mut kept = testing::run(2, |endpoint| match endpoint.rank() {
        Rank(0) => Ok(endpoint.send_buffer(1, 0, filled(endpoint, 100_000)?).map(|()| None)?),
        _ => Ok(Some(endpoint.recv_buffer::<u8>(0, 0)?.1)),
    });
    assert!(*kept.pop().flatten().unwrap() == payload(100_000));
}

#[test]
fn a_panic_in_a_closure_leaves_the_endpoint_usable() {
    on_each_driver(2, |endpoint| {
        let other = 1 - endpoint.rank().0;
        assert!(
            catch_unwind(AssertUnwindSafe(|| endpoint.send_with(
                other,
                0,
                2,
                |_: &mut [f64]| panic!()
            )))
            .is_err()
        );
        for value in [1.5, 2.5] {
            endpoint.send_with(other, 0, 3, |room| room.fill(value))?;
        }
        assert!(
            catch_unwind(AssertUnwindSafe(|| endpoint.recv_with(
                other,
                0,
                |_, _: &[f64]| panic!()
            )))
            .is_err()
        );
        assert_eq!(
            endpoint.recv_with(other, 0, |_, values: &[f64]| values.iter().sum::<f64>())?,
            7.5
        );
        Ok(())
    });
}
