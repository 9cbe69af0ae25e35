//! The in-network module, which overlays a group's messages as they pass and returns one result.
//!
//! A [`Module`] is what a switch would offer. [`Emulated`] does its work in software, inside a
//! member or a daemon. On one host the [`Board`] stands in for it, with no process in between.

mod board;
pub mod bundle;
mod emulated;
pub mod overlay;

pub use board::Board;
pub use emulated::Emulated;

use unisono_uapi::Rank;
use unisono_uapi::group::Head;

/// How a peer broke the protocol.
pub type Fault = &'static str;

/// Where a module's overlay goes once all below it have contributed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Above {
    /// To the next module up, which returns the result.
    Parent(Rank),
    /// To each of these in turn, in exchange for theirs. With none, the module is the root.
    Peers(Vec<Rank>),
}

/// A module's place in one group's tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wiring {
    /// The group's id.
    pub group: u64,
    /// Notes of any other epoch are ignored.
    pub epoch: u16,
    /// The number of members in the whole group.
    pub members: u32,
    /// The members and modules that contribute here, in the order in which they get results.
    pub below: Vec<Rank>,
    /// What lies above.
    pub above: Above,
}

impl Wiring {
    /// The ranks below, and then those above.
    pub fn ports(&self) -> Vec<Rank> {
        let above = match &self.above {
            Above::Parent(parent) => std::slice::from_ref(parent),
            Above::Peers(peers) => peers,
        };
        [&self.below, above].concat()
    }
}

/// A module has no slots left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

/// Takes the notes that a module sends.
pub trait Outlet {
    /// Sends a note to `to`.
    fn emit(&mut self, to: Rank, head: Head, body: &[u8]);
}

impl<F: FnMut(Rank, Head, &[u8])> Outlet for F {
    #[inline]
    fn emit(&mut self, to: Rank, head: Head, body: &[u8]) {
        self(to, head, body);
    }
}

/// A device that combines the rounds of groups. It does no I/O, and reads no clock.
pub trait Module {
    /// Gives a group its slots, in place of those of an earlier epoch. `round` is the first to come.
    fn admit(&mut self, wiring: Wiring, round: u64) -> Result<(), Full>;

    /// Frees a group's slots.
    fn dismiss(&mut self, group: u64);

    /// Takes a contribution, a result or a failure. A second copy, or one of a past round or
    /// epoch, has no effect.
    fn take(
        &mut self,
        from: Rank,
        head: Head,
        body: &[u8],
        outlet: &mut impl Outlet,
    ) -> Result<(), Fault>;

    /// Nothing more will come from `rank` in `group`, so each round that still needs it fails.
    fn lose(&mut self, group: u64, rank: Rank, outlet: &mut impl Outlet);

    /// Shows `each` the ranks that an open round waits for.
    fn awaited(&self, group: u64, each: &mut dyn FnMut(Rank));
}
