//! Named mailboxes: typed posts, request and reply, and groups with broadcast.
//!
//! ```
//! # unisono::testing::run(2, |endpoint| {
//! # let endpoint = &*endpoint;
//! use std::time::{Duration, Instant};
//! use unisono::mailbox::{Address, Mailbox};
//!
//! let deadline = Instant::now() + Duration::from_secs(10);
//! if endpoint.rank().0 == 0 {
//!     let mut mailbox = Mailbox::create(endpoint, "shout")?;
//!     let letter = mailbox.recv()?;
//!     letter.reply(&letter.read::<&str>()?.to_uppercase())?;
//! } else {
//!     let server = Address::wait_for(endpoint, "shout", deadline)?;
//!     assert_eq!(server.request::<String>("hello", deadline)?, "HELLO");
//! }
//! # Ok(()) });
//! ```
//!
//! Each type holds a [`Handle`](crate::Handle): `&Endpoint` on one thread, or a
//! [`SharedEndpoint`](crate::SharedEndpoint), which makes it and its futures `Send`.

mod address;
mod codec;
mod fault;
mod group;
mod inbox;
mod letter;
mod naming;
mod request;
mod tray;

pub use address::{Address, MailboxId};
pub use codec::Bytes;
#[doc(hidden)]
pub use codec::{decode, decode_into};
pub use fault::Fault;
pub use group::MailboxGroup;
pub use inbox::Mailbox;
pub use letter::{Letter, Replier};
pub use unisono_uapi::mailbox::MAX_BODY_BYTES;

use crate::matching::Key;
use crate::protocol::Core;
use crate::{Label, Result};
use unisono_uapi::{Context, Rank, Tag};

#[inline(always)]
fn label(tag: Tag) -> Label {
    Label::new(Context::MAILBOXES, tag)
}

#[inline(always)]
fn key(rank: Rank, tag: Tag) -> Key {
    Key::new(rank, label(tag))
}

/// Takes mail under a tag that `make` forms from a fresh number.
#[inline]
fn open_tag(core: &mut Core, make: fn(u64) -> Tag) -> Result<Tag> {
    let latest = match core.office.latest {
        Some(latest) => latest,
        None => u64::from_le_bytes(unisono_drivers::random()?),
    };
    let tag = make(*core.office.latest.insert(latest.wrapping_add(1)));
    core.office.open(tag);
    Ok(tag)
}
