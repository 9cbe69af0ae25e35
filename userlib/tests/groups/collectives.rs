//! Every collective against plain arithmetic, at lengths on both sides of each change of method.

use crate::on_every_path;
use std::ops::Range;
use unisono::group::{Concatenation, Op, Operator, packed};
use unisono::{Group, Rank, Result};

const LENGTHS: [usize; 10] = [0, 1, 2, 3, 17, 1023, 1025, 2049, 20_000, 150_001];

/// What `from` has for `to`.
fn data(from: u32, to: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| (at ^ from << 24 ^ to << 18).wrapping_mul(2_654_435_761)).collect()
}

fn joined(size: u32, part: impl Fn(u32) -> Vec<u32>) -> Vec<u32> {
    (0..size).flat_map(part).collect()
}

fn for_all_sizes(body: impl Fn(&Group<'_>, usize, u32) -> Result<()> + Sync) {
    for ranks in [1, 2, 3, 4, 5, 8, 11] {
        on_every_path(ranks, |group| {
            (0..).zip(LENGTHS).try_for_each(|(index, len)| body(group, len, index % ranks))
        });
    }
}

#[test]
fn data_of_equal_lengths_moves() {
    for_all_sizes(|group, len, root| {
        let (own, size) = (group.rank().0, group.size());
        let (mine, all) = (data(own, 0, len), joined(size, |from| data(from, 0, len)));
        let mut one = mine.clone();
        group.broadcast(root, &mut one)?;
        assert!(one == data(root, 0, len));

        let mut many = vec![0; all.len()];
        group.gather(root, &mine, if own == root { &mut many } else { &mut [] })?;
        assert!(own != root || many == all);
        many.fill(0);
        group.allgather(&mine, &mut many)?;
        assert!(many == all);
        group.scatter(root, if own == root { &all } else { &[] }, &mut one)?;
        assert!(one == mine);
        group.all_to_all(&joined(size, |to| data(own, to, len)), &mut many)?;
        assert!(many == joined(size, |from| data(from, own, len)));

        let only_mine = joined(size, |from| if from == own { mine.clone() } else { vec![0; len] });
        many.clone_from(&only_mine);
        group.allgather_in_place(&mut many)?;
        assert!(many == all);
        many = if own == root { only_mine } else { mine.clone() };
        group.gather_in_place(root, &mut many)?;
        assert!(own != root || many == all);
        many.iter_mut().filter(|_| own != root).for_each(|it| *it = 0);
        group.scatter_in_place(root, &mut many)?;
        assert!(many == if own == root { all } else { mine });
        Ok(())
    });
}

/// The spans of parts that lie in reverse order with gaps, and the buffer that holds them.
fn spread(size: u32, part: impl Fn(u32) -> Vec<u32>) -> (Vec<Range<usize>>, Vec<u32>) {
    let (mut spans, mut buffer) = (vec![0..0; size as usize], Vec::new());
    for member in (0..size).rev() {
        let start = buffer.len();
        buffer.extend(part(member));
        spans[member as usize] = start..buffer.len();
        buffer.push(0);
    }
    (spans, buffer)
}

#[test]
fn data_of_differing_lengths_moves() {
    for_all_sizes(|group, len, root| {
        let (own, size) = (group.rank().0, group.size());
        let part =
            |from: u32, to: u32| data(from, to, [len, 0, len / 7, 1][(from + 3 * to) as usize % 4]);
        let (mine, (spans, all)) = (part(own, 0), spread(size, |from| part(from, 0)));
        let mut many = vec![0; all.len()];
        group.gather_varying(root, &mine, &mut many, &spans)?;
        assert!(own != root || many == all);
        many.fill(0);
        group.allgather_varying(&mine, &mut many, &spans)?;
        assert!(many == all);
        many.fill(0);
        many[spans[own as usize].clone()].copy_from_slice(&mine);
        group.allgather_varying_in_place(&mut many, &spans)?;
        assert!(many == all);
        let mut one = vec![0; mine.len()];
        group.scatter_varying(root, &all, &spans, &mut one)?;
        assert!(one == mine);

        let (sends, input) = spread(size, |to| part(own, to));
        let (receives, expected) = spread(size, |from| part(from, own));
        let mut output = vec![0; expected.len()];
        group.all_to_all_varying(&input, &sends, &mut output, &receives)?;
        assert!(output == expected);

        let mut message = Concatenation::default();
        group.concat(&mine, &mut message)?;
        assert!(message.whole() == joined(size, |from| part(from, 0)));
        assert!(message[Rank(root)] == part(root, 0));
        Ok(())
    });
}

/// The fixed tree, spelt out.
fn in_tree_order<T: Copy>(vectors: &[Vec<T>], combine: fn(T, T) -> T) -> Vec<T> {
    let mut level = vectors.to_vec();
    while level.len() > 1 {
        let pair = |pair: &[Vec<T>]| match pair {
            [left, right] => left.iter().zip(right).map(|(&a, &b)| combine(a, b)).collect(),
            _ => pair[0].clone(),
        };
        level = level.chunks(2).map(pair).collect();
    }
    level.pop().unwrap()
}

fn check_reductions<T: unisono::Plain>(
    operator: Operator<T>,
    combine: fn(T, T) -> T,
    make: fn(u32) -> T,
) where
    Operator<T>: Sync,
{
    use zerocopy::IntoBytes;
    for_all_sizes(|group, len, root| {
        let (own, size) = (group.rank().index(), group.size() as usize);
        let vectors: Vec<Vec<_>> =
            (0..size as u32).map(|it| data(it, 0, len).into_iter().map(make).collect()).collect();
        let (mine, total) = (&vectors[own], in_tree_order(&vectors, combine));
        let check = |expected: &[T], run: &dyn Fn(&mut [T]) -> Result<()>| {
            let mut out = mine[..expected.len()].to_vec();
            run(&mut out).map(|()| {
                assert!(out.as_bytes() == expected.as_bytes(), "{size} members, {len} elements")
            })
        };
        check(&total, &|out| group.allreduce(&operator, mine, out))?;
        check(&total, &|out| group.allreduce_in_place(&operator, out))?;
        let at_root = if own == root as usize { &total } else { mine };
        check(at_root, &|out| group.reduce(root, &operator, mine, out))?;
        check(at_root, &|out| group.reduce_in_place(root, &operator, out))?;
        let prefix = in_tree_order(&vectors[..=own], combine);
        check(&prefix, &|out| group.scan(&operator, mine, out))?;
        check(&prefix, &|out| group.scan_in_place(&operator, out))?;
        let before = in_tree_order(&vectors[..own.max(1)], combine);
        check(&before, &|out| group.exclusive_scan(&operator, mine, out))?;
        check(&before, &|out| group.exclusive_scan_in_place(&operator, out))?;
        let share = len / size;
        check(&total[own * share..][..share], &|out| {
            group.reduce_scatter(&operator, &mine[..share * size], out)
        })?;
        let mut counts: Vec<_> = (0..size).map(|member| share * (member % 2)).collect();
        counts[root as usize] += len - counts.iter().sum::<usize>();
        let span = packed(counts.iter().copied())[own].clone();
        check(&total[span], &|out| group.reduce_scatter_varying(&operator, mine, &counts, out))
    });
}

#[test]
fn integers_are_summed() {
    check_reductions(Op::Sum.into(), u32::wrapping_add, |it| it);
}

#[test]
fn a_float_sum_has_the_bits_of_the_fixed_tree_on_every_path_and_at_every_length() {
    // Of such different sizes that nearly any other order rounds otherwise.
    check_reductions(
        Op::Sum.into(),
        |a, b| a + b,
        |it| it as i32 as f32 * (1 << (it >> 9 & 15)) as f32,
    );
}

#[test]
fn a_programs_operator_need_neither_commute_nor_associate() {
    fn combine(a: [u16; 3], b: [u16; 3]) -> [u16; 3] {
        [a[0].wrapping_mul(3).wrapping_sub(b[0]), a[1], b[2]]
    }
    check_reductions(Operator::new(combine), combine, |it| {
        [it as u16, (it >> 8) as u16, (it >> 16) as u16]
    });
}

#[test]
fn an_element_may_be_larger_than_any_buffer_of_the_library() {
    let add = |left: &[u8], right: &mut [u8]| {
        assert_eq!(left.len() % 100_000, 0);
        right.iter_mut().zip(left).for_each(|(right, left)| *right += left);
    };
    on_every_path(3, |group| {
        let mut data = vec![group.rank().0 as u8 + 1; 200_000];
        group.allreduce_in_place(Operator::custom_on_bytes(100_000, add), &mut data)?;
        assert!(data.iter().all(|&byte| byte == 6));
        Ok(())
    });
}

#[test]
fn the_report_shows_which_path_ran() {
    let paths = on_every_path(5, |group| {
        let before = group.report().paths;
        group.barrier()?;
        group.allreduce_in_place(Op::Max, &mut vec![0u8; 1 << 20])?;
        let after = group.report().paths;
        Ok([
            after.board - before.board,
            after.module - before.module,
            after.exchange - before.exchange,
            after.hosts,
        ])
    });
    assert_eq!(paths[4], [[2, 0, 0, 0], [0, 1, 0, 1], [0, 1, 0, 1], [0, 0, 1, 1]]);
}
