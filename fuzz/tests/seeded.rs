//! Runs every target briefly and without libFuzzer, so that none can rot.

use fastrand::Rng;
use unisono_fuzz::TARGETS;

const ROUNDS: u64 = 400;

fn damage(seed: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut input = seed.to_vec();
    for _ in 0..rng.u32(1..4) {
        // A ring is mostly zeros that nothing reads.
        let places = std::iter::repeat_with(|| rng.usize(..=input.len()));
        let at = places.take(30).find(|&at| input.get(at) != Some(&0)).unwrap_or(0);
        let at = input.len().min(at + rng.usize(..4));
        let end = input.len().min(at + rng.usize(1..9));
        let (byte, extreme) = (rng.u8(..), rng.choice([0, 1, 0x7f, 0xff]).unwrap());
        match rng.u32(..8) {
            0 => input.truncate(at),
            1 => drop(input.drain(at..end)),
            2 => input.extend_from_within(at..),
            3 | 4 => input[at..end].fill(extreme),
            _ => input.iter_mut().skip(at).take(1).for_each(|it| *it = byte),
        }
    }
    input
}

#[test]
fn each_target_takes_its_seeds_and_survives_damaged_ones() {
    for target in TARGETS {
        let (name, seeds) = (target.name, (target.seeds)());
        assert!(!seeds.is_empty(), "{name} has no seeds");
        assert!(seeds.iter().all(|seed| (target.run)(seed)), "{name} refuses a seed");
        let is_refused = |round: &u64| {
            let input = damage(&seeds[*round as usize % seeds.len()], &mut Rng::with_seed(*round));
            !std::panic::catch_unwind(|| (target.run)(&input))
                .unwrap_or_else(|_| panic!("{name} fails on b\"{}\"", input.escape_ascii()))
        };
        assert!((0..ROUNDS).filter(is_refused).count() > 0, "{name} refuses nothing");
    }
}
