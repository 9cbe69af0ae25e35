//! Groups through the public interface, with ranks as threads.

mod ahead;
mod collectives;
mod composite;
mod failures;
mod forms;
mod membership;
mod oracle;

use unisono::group::{Cluster, Shape};
use unisono::{Group, Result, testing};

/// Runs `body` on `ranks` members, once on each path that an operation can take, and returns each
/// path's results.
fn on_every_path<R: Send>(
    ranks: u32,
    body: impl Fn(&Group<'_>) -> Result<R> + Sync,
) -> Vec<Vec<R>> {
    testing::run(ranks, |endpoint| {
        let world = endpoint.world();
        let rank = world.rank().0;
        let blocks = Cluster::new(&world, &[rank / 4, rank / 2], 0)?;
        let dealt = Cluster::new(&world, &[rank % 3], 0)?;
        let exchange = world.reshaped(Shape::Exchange)?;
        [&world, blocks.group(), dealt.group(), &exchange].map(&body).into_iter().collect()
    })
}
