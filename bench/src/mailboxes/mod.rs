//! Mailboxes and futures.

#[derive(clap::Args)]
pub struct Options {}

pub fn show(_: &Options) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
