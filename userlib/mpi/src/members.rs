//! What MPI calls a group: an ordered set of the job's ranks.

use crate::abi;
use crate::error::Result;
use crate::state::mpi;
use foldhash::HashMap;
use std::ffi::c_int;
use std::rc::Rc;
use unisono::Rank;

pub struct Members {
    pub ranks: Vec<Rank>,
    /// Each member's place, unless the ranks are consecutive.
    places: Option<HashMap<Rank, u32>>,
}

impl Members {
    pub fn new(ranks: Vec<Rank>) -> Rc<Self> {
        let is_consecutive = ranks.windows(2).all(|pair| pair[1].0 == pair[0].0 + 1);
        let places = (!is_consecutive).then(|| ranks.iter().copied().zip(0..).collect());
        Rc::new(Self { ranks, places })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    pub fn place_of(&self, rank: Rank) -> Option<usize> {
        match &self.places {
            Some(places) => places.get(&rank).map(|&place| place as usize),
            None => {
                rank.index().checked_sub(self.ranks.first()?.index()).filter(|&it| it < self.len())
            }
        }
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.place_of(rank).is_some()
    }

    pub fn own_place(&self) -> Option<usize> {
        self.place_of(mpi().endpoint().rank())
    }

    /// The place that the program calls `rank`.
    pub fn check(&self, rank: c_int) -> Result<usize> {
        let len = self.len();
        ensure!((rank as usize) < len, ERR_RANK, "there is no rank {rank} among {len}");
        Ok(rank as usize)
    }

    /// `MPI_IDENT`, `MPI_SIMILAR` or `MPI_UNEQUAL`.
    pub fn compare(&self, other: &Self) -> c_int {
        if self.ranks == other.ranks {
            abi::IDENT
        } else if self.len() == other.len() && self.ranks.iter().all(|&rank| other.has(rank)) {
            abi::SIMILAR
        } else {
            abi::UNEQUAL
        }
    }

    pub fn publish(self: Rc<Self>) -> Result<abi::Group> {
        if self.ranks.is_empty() {
            Ok(abi::GROUP_EMPTY)
        } else {
            mpi().groups.borrow_mut().insert(self)
        }
    }
}
