//! Times checkpoints of several sizes, in turn with a plain write and `fsync` of as many bytes.
//!
//! `unisono run -n 2 --checkpoint-dir DIRECTORY checkpoint_time BYTES...`

use std::io::Write;
use std::time::{Duration, Instant};
use unisono::checkpoint::Registry;
use unisono::{Rank, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (endpoint, settings) = (unisono::init()?, Settings::from_environment()?);
    let world = endpoint.world();
    let plain = settings.checkpoint_dir.join(format!("plain-{}", endpoint.rank()));
    for bytes in std::env::args().skip(1) {
        let mut state = vec![0u8; bytes.parse()?];
        fastrand::fill(&mut state);
        let registry = Registry::<Vec<u8>>::new().vec("state", |state| state);
        let mut checkpoints = registry.open(&endpoint, &mut state)?;
        let mut times: [Vec<Duration>; 2] = Default::default();
        for _ in 0..if state.len() < 4 << 20 { 101 } else { 7 } {
            world.barrier()?;
            let began = Instant::now();
            checkpoints.checkpoint(&mut state)?;
            world.barrier()?;
            let between = Instant::now();
            let mut file = std::fs::File::create_new(&plain)?;
            file.write_all(&state).and_then(|()| file.sync_all())?;
            world.barrier()?;
            times[1].push(between.elapsed());
            times[0].push(between - began);
            drop(file);
            std::fs::remove_file(&plain)?;
            std::fs::File::open(&settings.checkpoint_dir)?.sync_all()?;
        }
        checkpoints.finish()?;
        let [checkpoint, plain] = times.map(|mut times| {
            times.sort();
            times[times.len() / 2]
        });
        if endpoint.rank() == Rank(0) {
            println!("{bytes} B a rank: checkpoint {checkpoint:.2?}, plain {plain:.2?}");
        }
    }
    Ok(())
}
