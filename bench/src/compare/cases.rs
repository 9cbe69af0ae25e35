//! What a comparison measures: the usual cases, those asked for, or a draw from a seed.

use super::Options;
use crate::task::{Case, Work};
use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

const K: usize = 1 << 10;
const M: usize = 1 << 20;
/// A draw has a size between each two of these. The first three are short.
const BANDS: [usize; 8] = [1, 48, 256, K, 16 * K, 256 * K, 4 * M, 40 * M];
/// The most that a draw has in flight from one rank, or among all of a group.
const MOST_IN_FLIGHT: usize = 16 * M;

fn usual_sizes(work: Work, is_networked: bool) -> &'static [usize] {
    match (work, is_networked) {
        (Work::Latency, _) => {
            &[8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M]
        }
        (Work::Stream, _) => &[8, K, 64 * K, M],
        (Work::First | Work::Paced, _) => &[8],
        _ if (Work::Window..=Work::Exchange).contains(&work) => &[8],
        (Work::Beside, _) => &[16 * M],
        (Work::Startup | Work::Service, _) => &[0],
        (Work::Halo, _) => &[64],
        (Work::Column | Work::Strided, _) => &[K, 64 * K, M],
        (Work::Put | Work::Get, _) => &[8, K, 64 * K, M, 16 * M],
        (Work::Locked | Work::Puts | Work::FetchAdd, _) => &[8],
        (Work::Threads, _) => &[2, 4],
        (Work::Handover, false) => &[4 * K, 64 * M],
        (Work::Matching | Work::Unexpected, false) => &[1, 10_000],
        _ => &[],
    }
}

pub fn chosen(options: &Options) -> Result<Vec<Case>> {
    let Options { work: works, size: sizes, .. } = options;
    if options.group.is_some() || works.iter().any(|work| work.is_groups()) {
        let mut cases = Case::of_groups(works, sizes, &[8, 256, 8 * K, 256 * K, 16 * M])?;
        cases.retain(|case| case.work.is_collective());
        return Ok(cases);
    }
    let cases_of = |&work: &Work| {
        let sizes = match sizes.is_empty() {
            true => usual_sizes(work, options.net),
            false if !works.is_empty() || matches!(work, Work::Latency | Work::Stream) => sizes,
            false => &[],
        };
        sizes.iter().map(move |&size| Case::new(work, size))
    };
    let works = if works.is_empty() { Work::value_variants() } else { works };
    Ok(works.iter().filter(|work| !work.is_groups()).flat_map(cases_of).collect())
}

/// A number from `least` to `most`, with each order of magnitude as likely as any other.
pub fn between(random: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.f64())).round() as usize
}

/// Every kind of work that so many ranks can do, with sizes and offsets drawn from `seed`.
pub fn drawn(seed: u64, ranks: u32, is_networked: bool) -> Vec<Case> {
    let random = &mut Rng::with_seed(seed);
    let sizes: Vec<_> = BANDS.windows(2).map(|band| between(random, band[0], band[1])).collect();
    let mut cases = Vec::new();
    for &work in Work::value_variants() {
        let at_once = if work.is_groups() { (ranks * ranks) as usize } else { work.window() };
        let fitting = sizes[3..6].iter().filter(|&&size| size * at_once <= MOST_IN_FLIGHT).count();
        let (short, long) = (sizes[random.usize(..3)], sizes[3 + random.usize(..fitting.max(1))]);
        let picked = match work {
            _ if work.is_groups() && !work.is_collective() => continue,
            Work::Barrier | Work::Service => vec![0],
            Work::Halo => vec![between(random, 40, 100)],
            _ if work.is_groups() => [short, long].map(|size| size.next_multiple_of(8)).into(),
            // Only Unisono and iceoryx2 hand buffers over.
            _ if ranks > 2 || work == Work::Handover => continue,
            Work::Latency | Work::Stream => sizes.clone(),
            Work::Matching | Work::Unexpected if is_networked => continue,
            Work::Matching | Work::Unexpected => {
                vec![between(random, 1, 100), between(random, 10_000, 100_000)]
            }
            Work::Threads => vec![between(random, 2, 4), between(random, 16, 40)],
            Work::First | Work::Paced | Work::Locked | Work::Puts => vec![short],
            Work::Beside => vec![sizes[6]],
            Work::Startup | Work::FetchAdd => usual_sizes(work, is_networked).into(),
            _ => vec![short, long],
        };
        let unit = if work.is_groups() { 8 } else { 1 };
        for size in picked {
            let is_aligned = work.counts().is_some() || size == 0 || random.bool();
            let offset = if is_aligned { 0 } else { unit * random.usize(1..64 / unit) };
            cases.push(Case { work, size, offset });
        }
    }
    cases
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_a_draw_that_has_odd_sizes_and_unaligned_buffers() {
        let cases = drawn(1, 2, false);
        assert!(cases == drawn(1, 2, false) && cases != drawn(2, 2, false));
        assert!(cases.iter().any(|case| case.size % 2 == 1 && case.offset % 2 == 1));
        let is_left_out = |work: &&Work| !cases.iter().any(|case| case.work == **work);
        let left_out: Vec<_> = Work::value_variants().iter().filter(is_left_out).collect();
        assert!(left_out.iter().all(|&&work| !crate::task::Interface::Mpi.does(work)));
    }
}
