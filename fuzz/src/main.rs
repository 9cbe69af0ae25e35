//! The libFuzzer program. `FUZZ_TARGET` names one of [`unisono_fuzz::TARGETS`].
//!
//! With `FUZZ_SEEDS` it writes each target's seeds under that folder instead, and lists the targets.
#![no_main]

use std::path::Path;
use std::sync::OnceLock;
use unisono_fuzz::{TARGETS, Target};

static CHOSEN: OnceLock<&Target> = OnceLock::new();

fn write_seeds(corpus: &Path) -> std::io::Result<()> {
    for target in TARGETS {
        println!("{}", target.name);
        let folder = corpus.join(target.name);
        std::fs::create_dir_all(&folder)?;
        for (index, seed) in (target.seeds)().iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}

fn choose() -> &'static Target {
    if let Some(corpus) = std::env::var_os("FUZZ_SEEDS") {
        let written = write_seeds(corpus.as_ref()).inspect_err(|error| eprintln!("{error}"));
        std::process::exit(written.is_err().into());
    }
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("FUZZ_TARGET names no target: use scripts/fuzz");
        std::process::exit(2)
    })
}

libfuzzer_sys::fuzz_target!(init: CHOSEN.get_or_init(choose), |input: &[u8]| {
    (CHOSEN.get_or_init(choose).run)(input);
});
