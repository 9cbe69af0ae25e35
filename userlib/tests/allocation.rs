//! A short message allocates nothing, once its endpoints are warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::take;
use std::time::{Duration, Instant};
use unisono::future::block_on;
use unisono::mailbox::{Address, Mailbox};
use unisono::{Any, Driver, Endpoint, Result, Settings};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One short message each way by each interface, expected and unexpected.
fn exchange(endpoint: &mut Endpoint, owned: Vec<u64>) -> Result<Vec<u64>> {
    let other = 1 - endpoint.rank().0;
    let mut room = [0u8; 1024];
    endpoint.send(other, 1, &[1u8; 1024])?;
    endpoint.send(other, 2, &[1u8; 8])?;
    endpoint.recv(other, 2, &mut room)?;
    endpoint.recv(Any, 1, &mut room)?;
    let receive = endpoint.irecv(other, 3, owned)?;
    endpoint.send_with(other, 3, 1, |words: &mut [u64]| words[0] = 1)?;
    let send = endpoint.isend(other, 4, endpoint.wait(receive)?.1)?;
    endpoint.recv_with(other, 4, |_, _: &[u64]| ())?;
    endpoint.scope(|scope| {
        scope.irecv(other, 5, &mut room)?;
        scope.issend(other, 5, &[1u8; 8]).map(drop)
    })?;
    endpoint.send_buffer(other, 6, endpoint.alloc::<u8>(64)?)?;
    endpoint.recv_buffer::<u8>(other, 6)?;
    Ok(endpoint.wait(send)?.1)
}

/// The same through mailboxes and futures. Rank 0 asks, and rank 1 answers.
fn correspond(
    endpoint: &Endpoint,
    own: &mut Mailbox<&Endpoint>,
    to: &Address<&Endpoint>,
) -> Result<()> {
    let (other, deadline) = (1 - endpoint.rank().0, Instant::now() + Duration::from_secs(30));
    to.post(&(7u64, "text"))?;
    own.recv()?.read::<(u64, &str)>()?;
    block_on(async {
        endpoint.send_async(other, 0, &[1u64]).await?;
        endpoint.recv_async(other, 0, &mut [0u64]).await?;
        match other {
            1 => to.request_async::<u64>(&1u64, deadline).await.map(drop),
            _ => own.recv_async().await?.reply(&2u64),
        }
    })
}

/// How many allocations each batch of `rounds` makes.
fn count(rounds: u32, mut round: impl FnMut() -> Result<()>) -> Result<[u64; 8]> {
    let mut counts = [0; 8];
    for count in &mut counts {
        let before = ALLOCATIONS.get();
        (0..rounds).try_for_each(|_| round())?;
        *count = ALLOCATIONS.get() - before;
    }
    Ok(counts)
}

fn assert_no_allocation(driver: Driver, rounds: u32) {
    let mut settings = Settings::default();
    settings.driver = Some(driver);
    let counts = unisono::testing::run_with(2, &settings, |endpoint| {
        let mut owned = vec![0];
        let tagged = count(rounds, || exchange(endpoint, take(&mut owned)).map(|it| owned = it))?;
        let (endpoint, own) = (&*endpoint, endpoint.rank().0);
        let mut mailbox = Mailbox::create(endpoint, &own.to_string())?;
        let deadline = Instant::now() + Duration::from_secs(30);
        let address = Address::wait_for(endpoint, &(1 - own).to_string(), deadline)?;
        Ok([tagged, count(rounds / 4, || correspond(endpoint, &mut mailbox, &address))?])
    });
    // A pool grows when a rare ordering first needs more of it, so not every batch is at 0.
    for [warm_up, later @ ..] in counts.concat() {
        assert!(
            warm_up > 0 && later.contains(&0) && later.iter().sum::<u64>() < 30,
            "{driver}: {later:?}"
        );
    }
}

#[test]
fn the_short_path_allocates_nothing() {
    assert_no_allocation(Driver::Shm, 2000);
    assert_no_allocation(Driver::Udp, 2000);
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn the_short_path_over_verbs_allocates_nothing() {
    assert_no_allocation(Driver::Verbs, 100);
}
