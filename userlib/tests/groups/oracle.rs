//! The module against a model of the hardware, which can do nothing but count signals.
//!
//! Each digit of a number is a scale with a position for each value, on which a member raises one
//! signal. All else follows from how many signals each position gets.

use crate::on_every_path;
use std::collections::BTreeMap;
use unisono::group::{Op, Sign};
use unisono::{Rank, Result};

/// For each position of a digit's scale that has any, the number of signals.
fn signals(numbers: &[u64], base: u64, place: u32) -> BTreeMap<u64, u64> {
    let mut counts = BTreeMap::new();
    numbers
        .iter()
        .for_each(|number| *counts.entry(number / base.pow(place) % base).or_default() += 1);
    counts
}

fn sum(numbers: &[u64]) -> u64 {
    let weigh =
        |place| signals(numbers, 10, place).iter().map(|(digit, count)| digit * count).sum::<u64>();
    (0..10).map(|place| weigh(place) * 10u64.pow(place)).sum()
}

/// From the top digit down, members fall silent when they see a better one. Returns the extreme
/// and the first member left.
fn extreme(numbers: &[u64], is_max: bool) -> (u64, Rank) {
    let (mut left, mut value): (Vec<_>, _) = ((0..numbers.len()).collect(), 0);
    for place in (0..10).rev() {
        let scale = signals(&left.iter().map(|&it| numbers[it]).collect::<Vec<_>>(), 10, place);
        let best = *if is_max { scale.keys().next_back() } else { scale.keys().next() }.unwrap();
        left.retain(|&it| numbers[it] / 10u64.pow(place) % 10 == best);
        value = value * 10 + best;
    }
    (value, Rank(left[0] as u32))
}

fn bitwise(numbers: &[u64], is_set: impl Fn(u64) -> bool) -> u64 {
    let ones = |place| signals(numbers, 2, place).get(&1).copied().unwrap_or(0);
    (0..32).map(|place| u64::from(is_set(ones(place))) << place).sum()
}

#[test]
fn the_model_adds_by_counting_signals() {
    let numbers = [68, 58, 68];
    assert_eq!(signals(&numbers, 10, 1), [(6, 2), (5, 1)].into());
    assert_eq!(signals(&numbers, 10, 0), [(8, 3)].into());
    assert_eq!(sum(&numbers), 194);
    assert_eq!(extreme(&[68, 71, 9, 71], true), (71, Rank(1)));
}

#[test]
fn every_overlay_gives_what_the_model_gives() {
    for size in [2, 3, 7] {
        on_every_path(size, |group| {
            let mut rng = fastrand::Rng::with_seed(size.into());
            for _ in 0..40 {
                // Small ranges make ties.
                let most = 1 << rng.u32(1..=32);
                let numbers: Vec<_> = (0..size).map(|_| rng.u64(..most)).collect();
                let minus: Vec<_> = (0..size).map(|_| rng.bool()).collect();
                let (own, everyone) = (group.rank().index(), u64::from(size));
                let (mine, max, min) =
                    (numbers[own], extreme(&numbers, true), extreme(&numbers, false));
                let overlay = |op| -> Result<_> {
                    let (mut integers, mut floats) = ([mine; 19], [mine as f64; 19]);
                    group.allreduce_in_place(op, &mut integers)?;
                    group.allreduce_in_place(op, &mut floats)?;
                    assert_eq!(integers, [integers[0]; 19]);
                    Ok((integers[0], floats[18]))
                };
                for (op, expected) in [(Op::Sum, sum(&numbers)), (Op::Max, max.0), (Op::Min, min.0)]
                {
                    assert_eq!(overlay(op)?, (expected, expected as f64));
                }
                assert_eq!(overlay(Op::And)?.0, bitwise(&numbers, |ones| ones == everyone));
                assert_eq!(overlay(Op::Or)?.0, bitwise(&numbers, |ones| ones > 0));
                assert_eq!(overlay(Op::Xor)?.0, bitwise(&numbers, |ones| ones % 2 == 1));
                assert_eq!(
                    (group.max_with_rank(&[mine])?, group.min_with_rank(&[mine])?),
                    (vec![max], vec![min])
                );
                assert_eq!(group.max_with_rank(&[mine as f64; 3])?[2], (max.0 as f64, max.1));
                assert_eq!(group.elect(Some(mine))?, Some(max.1));

                let side = |is_minus| {
                    (0..numbers.len())
                        .filter(|&it| minus[it] == is_minus)
                        .map(|it| numbers[it])
                        .collect::<Vec<_>>()
                };
                let mut signed = [mine as i64];
                group.signed_sum(if minus[own] { Sign::Minus } else { Sign::Plus }, &mut signed)?;
                assert_eq!(signed[0], sum(&side(false)) as i64 - sum(&side(true)) as i64);
                assert_eq!(group.count(minus[own])? as usize, side(true).len());

                let units = signals(&numbers, 10, 0);
                let counts: Vec<_> =
                    (0..10).map(|digit| units.get(&digit).copied().unwrap_or(0)).collect();
                let votes = group.vote(Some(mine as usize % 10), 10)?;
                assert_eq!(votes.into_iter().map(u64::from).collect::<Vec<_>>(), counts);
                let edges: Vec<_> = (1..10).map(f64::from).collect();
                assert_eq!(group.histogram(&[(mine % 10) as f64, f64::NAN], &edges)?, counts);
                let mut product = [mine % 10];
                group.allreduce_in_place(Op::Product, &mut product)?;
                assert_eq!(
                    product[0],
                    units.iter().map(|(digit, &count)| digit.pow(count as u32)).product()
                );
            }
            Ok(())
        });
    }
}
