//! Shuttles: frame buffers that stay with whoever received them last.
//!
//! Reading a frame pulls its lines into the reader's cache. A reply written to those same lines
//! needs no further trip between the cores, where fresh lines of a ring would. A side that holds
//! no shuttle uses the ring's data area, so none ever has to be given back.

use unisono_uapi::shm::SHUTTLES;

/// A shuttle as this side names it: below [`SHUTTLES`] in the memory of its own ring, and from
/// there on in the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shuttle(u8);

impl Shuttle {
    /// The shuttle that the peer calls `name`.
    #[inline]
    pub fn from_peer(name: u8) -> Option<Self> {
        (name < 2 * SHUTTLES).then_some(Self(name ^ SHUTTLES))
    }

    #[inline]
    pub fn name(self) -> u8 {
        self.0
    }

    #[inline]
    pub fn is_in_our_ring(self) -> bool {
        self.0 < SHUTTLES
    }

    /// Its place among those of its ring.
    #[inline]
    pub fn index(self) -> u8 {
        self.0 % SHUTTLES
    }
}

/// The shuttles that this side holds for one peer, the warmest on top.
#[derive(Debug)]
pub struct Dock {
    stack: [u8; 2 * SHUTTLES as usize],
    len: u8,
    held: u32,
}

impl Default for Dock {
    fn default() -> Self {
        Self {
            stack: std::array::from_fn(|index| index as u8),
            len: SHUTTLES,
            held: (1 << SHUTTLES) - 1,
        }
    }
}

impl Dock {
    #[inline]
    pub fn top(&self) -> Option<Shuttle> {
        self.stack.get(usize::from(self.len).wrapping_sub(1)).copied().map(Shuttle)
    }

    /// Gives up the shuttle on [top](Self::top).
    #[inline]
    pub fn depart(&mut self, shuttle: Shuttle) {
        self.len -= 1;
        self.held &= !(1 << shuttle.0);
    }

    /// Returns false if the shuttle was not the peer's to send.
    #[inline]
    pub fn arrive(&mut self, shuttle: Shuttle) -> bool {
        let is_new = self.held & 1 << shuttle.0 == 0;
        if is_new {
            self.held |= 1 << shuttle.0;
            self.stack[usize::from(self.len)] = shuttle.0;
            self.len += 1;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuttle_has_one_holder_at_a_time() {
        let (mut ours, mut theirs) = (Dock::default(), Dock::default());
        let mut last = None;
        while let Some(shuttle) = ours.top() {
            ours.depart(shuttle);
            let arrived = Shuttle::from_peer(shuttle.name()).unwrap();
            assert!(!arrived.is_in_our_ring() && arrived.index() == shuttle.index());
            assert!(theirs.arrive(arrived) && !theirs.arrive(arrived));
            last = Some(arrived);
        }
        assert_eq!((theirs.top(), theirs.len), (last, 2 * SHUTTLES));
        assert_eq!(Shuttle::from_peer(2 * SHUTTLES), None);
    }
}
