//! Futures for any executor, an endpoint for many threads, and a descriptor for epoll loops.
//!
//! ```
//! # unisono::testing::run(2, |endpoint| {
//! unisono::future::block_on(async {
//!     let other = 1 - endpoint.rank().0;
//!     endpoint.send_async(other, 7, b"hello").await?;
//!     let (_, text) = endpoint.recv_vec_async::<u8>(other, 7).await?;
//!     assert_eq!(text, b"hello");
//!     Ok(())
//! })
//! # });
//! ```
//!
//! Every future can be dropped or forgotten at any point. A receive has then taken nothing, and a
//! send that has been polled is still delivered. The futures of an [`Endpoint`](crate::Endpoint)
//! stay on its thread; those of a [`SharedEndpoint`] are `Send`.

mod executor;
pub(crate) mod flight;
mod handle;
mod messages;
mod poller;
mod shared;
pub(crate) mod until;
pub(crate) mod whole;

pub use executor::{block_on, block_on_until};
pub use handle::Handle;
pub(crate) use handle::Reach;
pub use poller::{Armed, Poller};
pub use shared::SharedEndpoint;
