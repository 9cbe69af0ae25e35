//! `unisono board`.

#[derive(clap::Args)]
pub struct Options {}

pub async fn run(_: Options) -> anyhow::Result<i32> {
    anyhow::bail!("the board is not built yet")
}
