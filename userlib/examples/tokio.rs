//! A service on tokio. Rank 0 squares numbers, slowly, and every rank asks it from many tasks:
//!
//! ```sh
//! cargo build --release --workspace --bins --example tokio
//! target/release/unisono run -n 4 target/release/examples/tokio
//! ```

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;
use unisono::future::Poller;
use unisono::group::{Call, Op};
use unisono::mailbox::{Address, Mailbox};
use unisono::{Rank, Result, SharedEndpoint};

const TASKS: u64 = 100;

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(30)
}

/// Optional: tokio's reactor then wakes the futures, and not the library's thread.
async fn drive(endpoint: SharedEndpoint) -> Result<()> {
    let poller = Poller::new(endpoint)?;
    let own = poller.as_fd().try_clone_to_owned()?;
    // SAFETY: it owns the descriptor, which so stays open and the same.
    let descriptor = unsafe { AsyncFd::register(own) }.map_err(std::io::Error::from)?;
    let readable = || async { descriptor.readable().await.map(|mut it| it.clear_ready()) };
    Err(poller.drive(readable).await.into())
}

async fn serve(endpoint: SharedEndpoint) -> Result<()> {
    let mut mailbox = Mailbox::create_async(endpoint, "square").await?;
    loop {
        let letter = mailbox.recv_async().await?;
        // A request that makes no sense is dropped, which tells its sender.
        let Ok(number) = letter.read::<u64>() else { continue };
        let replier = letter.replier();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(number % 10)).await;
            replier.reply(&number.wrapping_mul(number))
        });
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let endpoint = unisono::init()?.into_shared();
    tokio::spawn(drive(endpoint.clone()));
    if endpoint.rank() == Rank(0) {
        tokio::spawn(serve(endpoint.clone()));
    }

    let service = Address::wait_for_async(endpoint.clone(), "square", deadline()).await?;
    let mut tasks = JoinSet::new();
    for number in 1..=TASKS {
        let service = service.clone();
        tasks.spawn(async move { service.request_async::<u64>(&number, deadline()).await });
    }
    let sum = tasks.join_all().await.into_iter().sum::<Result<u64>>()?;

    // This also keeps the service up until every rank has its answers.
    let mut total = [0];
    endpoint.world().run_async(Call::allreduce(Op::Sum, &[sum], &mut total)).await?;
    println!(
        "rank {}: my squares add up to {sum}, and everyone's to {}",
        endpoint.rank(),
        total[0]
    );
    Ok(())
}
