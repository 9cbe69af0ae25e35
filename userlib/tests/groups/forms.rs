//! Operations in flight, deadlines, the split barrier and the scale.

use crate::on_every_path;
use std::time::{Duration, Instant};
use unisono::future::block_on;
use unisono::group::{Call, Concatenation, Op, Operator, Shape, Speeches};
use unisono::{Error, Rank, testing};

fn soon() -> Instant {
    Instant::now() + Duration::from_millis(20)
}

#[test]
fn many_operations_are_in_flight_and_end_in_any_order() {
    on_every_path(5, |group| {
        let own = u64::from(group.rank().0);
        let mut vectors: Vec<_> =
            (0..30).map(|index| vec![own + index; 1 << (index % 17)]).collect();
        let mut message = Concatenation::default();
        let text = vec![own as u8; own as usize * 3000];
        let last = group.start(Call::concat(&text, &mut message));
        let pending: Vec<_> = vectors
            .iter_mut()
            .map(|it| group.start(Call::allreduce_in_place(Op::Sum, it)))
            .collect();
        group.barrier()?;
        pending.into_iter().rev().chain([last]).try_for_each(|it| it.wait())?;
        assert!(
            (0..).zip(&vectors).all(|(index, sums)| sums.iter().all(|&sum| sum == 10 + 5 * index))
        );
        assert_eq!(message[Rank(4)], [4; 12_000]);
        Ok(())
    });
}

#[test]
fn after_a_deadline_the_output_is_untouched_and_the_group_in_step() {
    on_every_path(3, |group| {
        for len in [1, 100_000] {
            let mut data = vec![1u32; len];
            if group.rank() == Rank(0) {
                let late = group.run_until(Call::allreduce_in_place(Op::Sum, &mut data), soon());
                assert!(matches!(late, Err(Error::TimedOut)));
                (1..3).try_for_each(|rank| group.endpoint().send(rank, 0, b""))?;
            } else {
                group.endpoint().recv::<u8>(0, 0, &mut [])?;
                group.allreduce_in_place(Op::Sum, &mut data)?;
            }
            assert_eq!(group.count(true)?, 3);
            assert_eq!(data, vec![if group.rank() == Rank(0) { 1 } else { 3 }; len]);
        }
        Ok(())
    });
}

#[test]
fn an_operation_goes_on_while_its_member_computes() {
    let met = std::sync::Barrier::new(4);
    on_every_path(4, |group| {
        let mut data = vec![1.0f32; 300_000];
        let call = Call::allreduce_in_place(Op::Sum, &mut data);
        // Rank 0 hosts the modules, and stays out of the library until the others have finished.
        match group.rank() {
            Rank(0) => _ = group.overlap(call, || met.wait())?,
            _ => _ = group.run(call).map(|()| met.wait())?,
        }
        assert!(data.iter().all(|&sum| sum == 4.0));
        Ok(())
    });
}

#[test]
fn a_programs_operator_runs_on_the_programs_thread() {
    on_every_path(3, |group| {
        let thread = std::thread::current().id();
        let add = Operator::new(
            move |a: u32, b| if std::thread::current().id() == thread { a + b } else { 0 },
        );
        let mut data = [1];
        group.overlap(Call::allreduce_in_place(add, &mut data), || {
            std::thread::sleep(Duration::from_millis(50))
        })?;
        assert_eq!(data, [3]);
        Ok(())
    });
}

#[test]
fn all_learn_when_the_last_lets_go_and_not_before() {
    on_every_path(4, |group| {
        let (endpoint, busy) = (group.endpoint(), group.busy());
        if group.rank() == Rank(2) {
            return (0..3)
                .try_for_each(|_| endpoint.recv::<u8>(unisono::Any, 0, &mut []).map(drop));
        }
        let released = busy.release();
        assert!(!released.test() && released.wait_until(soon()).is_err());
        endpoint.send(2, 0, b"")?;
        released.wait()
    });
}

#[test]
fn a_member_that_lets_go_and_closes_still_serves_its_module() {
    testing::run(4, |endpoint| {
        let group = endpoint.world().reshaped(Shape::Exchange)?;
        if group.rank() == Rank(0) {
            drop(group.busy());
            return Ok(());
        }
        // Its refusal shows that it is closing.
        assert!(matches!(endpoint.ssend(0, 0, b"?"), Err(Error::Refused(_))));
        group.barrier()
    });
}

#[test]
fn any_subset_speaks_and_all_hear_one_order() {
    on_every_path(6, |group| {
        let (mut rng, mut heard) = (fastrand::Rng::with_seed(3), Speeches::default());
        for round in 0..60u16 {
            let mut speech =
                |member| rng.bool().then(|| vec![round ^ member; (1 << rng.u32(..15)) - 1]);
            let speeches: Vec<_> =
                (0..6).map(|member| speech(member).filter(|_| round % 10 != 0)).collect();
            let mine = speeches[group.rank().index()].as_deref();
            group.speak(mine, &mut heard)?;
            let expected = (0..)
                .map(Rank)
                .zip(&speeches)
                .filter_map(|(rank, it)| Some((rank, it.as_deref()?)));
            assert!(heard.iter().eq(expected));
            let before = speeches[..group.rank().index()].iter().flatten().count();
            assert_eq!(group.scale(mine.is_some())?.turn_of(group.rank()), mine.map(|_| before));
        }
        Ok(())
    });
}

#[test]
fn a_scale_of_more_than_a_word_names_the_right_members() {
    testing::run(70, |endpoint| {
        let scale = endpoint.world().scale([0, 63, 64, 69].contains(&endpoint.rank().0))?;
        assert!(scale.speakers().eq([0, 63, 64, 69].map(Rank)));
        assert_eq!(
            endpoint.world().elect(Some(u64::MAX).filter(|_| endpoint.rank().0 > 64))?,
            Some(Rank(65))
        );
        assert_eq!(endpoint.world().elect(None)?, None);
        Ok(())
    });
}

/// Unwinding would leave the receive with a buffer that its caller has taken back.
#[test]
fn a_dropped_operations_operator_cannot_unwind_through_another_call() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("an operator's destructor panics, as this test intends");
        }
    }
    testing::run(2, |endpoint| {
        let world = endpoint.world();
        world.barrier()?;
        if endpoint.rank() == Rank(1) {
            endpoint.recv::<u8>(0, 0, &mut [])?;
            world.allreduce_in_place(Operator::new(u8::wrapping_add), &mut [1])?;
            return endpoint.send(0, 0, &vec![7u8; 1 << 20]);
        }
        let bomb = Bomb;
        let add = move |left: u8, right| (&bomb, left.wrapping_add(right)).1;
        drop(world.start(Call::allreduce_in_place(Operator::new(add), &mut [1])));
        endpoint.send::<u8>(1, 0, &[])?;
        assert!(endpoint.recv_vec::<u8>(1, 0)?.1 == vec![7; 1 << 20]);
        Ok(())
    });
}

#[test]
fn an_operation_in_the_background_writes_only_what_is_its_result() {
    on_every_path(3, |group| {
        let (own, root) = (group.rank().0, Rank(1));
        // The next operations run in the memory that this one has filled.
        group.start(Call::allgather(&[9u32; 4], &mut [0; 12])).wait()?;
        let mut output = [7u32; 6];
        group.start(Call::allgather_varying(&[own], &mut output, &[0..1, 2..3, 4..5])).wait()?;
        assert_eq!(output, [0, 7, 1, 7, 2, 7]);

        let mut output = [7u32; 3];
        group.start(Call::gather(root, &[own], &mut output)).wait()?;
        assert_eq!(output, if own == 1 { [0, 1, 2] } else { [7; 3] });

        let mut output = [7u32];
        block_on(group.run_async(Call::exclusive_scan(Op::Sum, &[own + 1], &mut output)))?;
        assert_eq!(output, [[7], [1], [3]][own as usize]);

        let (input, mut output) = (vec![1u32; 1 + own as usize], vec![7u32; 1 + own as usize]);
        let result = block_on(group.run_async(Call::allreduce(Op::Sum, &input, &mut output)));
        assert!(matches!(result, Err(Error::Disagreement(_))) && output.iter().all(|&it| it == 7));
        Ok(())
    });
}
