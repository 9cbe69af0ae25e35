//! The public interface, over shared memory and over UDP on loopback.

mod checkpoints;
mod errors;
mod futures;
mod mailboxes;
mod messages;
mod requests;
mod segments;
mod settings;
mod zero_copy;

use std::time::{Duration, Instant};
use unisono::{Driver, Endpoint, Rank, Result, Settings};

/// Sizes on each side of every protocol switch.
const SIZES: [usize; 19] = [
    0,
    1,
    7,
    8,
    16,
    17,
    40,
    41,
    1000,
    8880,
    8881,
    32_832,
    32_833,
    65_537,
    262_144,
    262_145,
    600_000,
    4 << 20,
    (9 << 20) + 3,
];

fn with_driver(driver: Driver) -> Settings {
    let mut settings = Settings::default();
    settings.driver = Some(driver);
    settings
}

fn on_each_driver(ranks: u32, body: impl Fn(&mut Endpoint) -> Result<()> + Sync) {
    for driver in [Driver::Shm, Driver::Udp] {
        unisono::testing::run_with(ranks, &with_driver(driver), |endpoint| {
            assert_eq!(endpoint.driver((endpoint.rank().0 + 1) % ranks)?, driver);
            body(endpoint)
        });
    }
}

/// Runs `first` as rank 0 and `second` as rank 1.
fn pair(
    first: impl Fn(&mut Endpoint) -> Result<()> + Sync,
    second: impl Fn(&mut Endpoint) -> Result<()> + Sync,
) {
    on_each_driver(
        2,
        |endpoint| if endpoint.rank() == Rank(0) { first(endpoint) } else { second(endpoint) },
    );
}

fn payload(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Returns once the other rank of a pair has come here too.
fn meet(endpoint: &Endpoint) -> Result<()> {
    let (other, label) = (1 - endpoint.rank().0, unisono::Label::new(99, 0));
    let sent = endpoint.isend(other, label, Vec::<u8>::new())?;
    endpoint.recv::<u8>(other, label, &mut [])?;
    endpoint.wait(sent)?;
    Ok(())
}

/// A deadline that only a hang reaches.
fn late() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// A deadline that is meant to pass.
fn soon() -> Instant {
    Instant::now() + Duration::from_millis(30)
}
