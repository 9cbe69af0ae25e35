//! Whom a gateway forwards for, and where each packet goes next. It does no I/O.

use crate::net::Way;
use crate::tcp::conduit::is_signed;
use foldhash::HashMap;
use slab::Slab;
use std::sync::Arc;
use unisono_uapi::atlas::{Atlas, MachineId};
use unisono_uapi::control::JobKey;
use unisono_uapi::packet::Header;
use unisono_uapi::stream::{FOR_CONDUIT, FOR_DATA, FOR_TETHER, FOR_TRUNK, HELLO_BYTES, Hello};
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::FromBytes;

/// A rank or gateway in one of this gateway's networks.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub way: Way,
    /// Whether its datagrams go through a conduit.
    pub has_conduit: bool,
    pub takes_batches: bool,
    /// The number of the last hello that opened its conduit.
    pub last_hello: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Resident {
    pub machine: MachineId,
    pub incarnation: u64,
    /// Its place among the neighbours, if it is one.
    pub neighbour: Option<usize>,
}

#[derive(Debug)]
pub struct Job {
    pub pass: JobKey,
    pub ranks: HashMap<Rank, Resident>,
}

/// What is to become of a connection.
#[derive(Debug, PartialEq, Eq)]
pub enum Errand {
    /// It is this neighbour's conduit.
    Conduit(usize),
    /// It goes on to this neighbour, which may be the rank that was called.
    Onward { neighbour: usize, is_callee: bool, is_tether: bool },
}

#[derive(Debug)]
pub struct Table {
    pub atlas: Arc<Atlas>,
    pub own: MachineId,
    /// What the other gateways show.
    pub pass: JobKey,
    pub jobs: HashMap<[u8; 6], Job>,
    /// The place among the neighbours of each gateway that is one.
    pub gateways: HashMap<MachineId, usize>,
    pub neighbours: Slab<Neighbour>,
}

impl Table {
    /// The neighbour that gets what goes between two ranks, and whether it is the receiver.
    #[inline]
    fn next(&self, job: [u8; 6], from: u32, to: u32) -> Option<(usize, bool)> {
        let ranks = &self.jobs.get(&job)?.ranks;
        let (from, to) = (ranks.get(&Rank(from))?, ranks.get(&Rank(to))?);
        match self.atlas.next_after(self.own, from.machine, to.machine)? {
            next if next == to.machine => Some((to.neighbour?, true)),
            next => Some((*self.gateways.get(&next)?, false)),
        }
    }

    /// The neighbour that gets `datagram`, by its header alone.
    #[inline]
    pub fn forward(&self, datagram: &[u8]) -> Option<usize> {
        let (header, _) = Header::ref_from_prefix(datagram).ok()?;
        let (next, _) = self.next(header.job, header.source.get(), header.destination.get())?;
        (header.version == WIRE_VERSION).then_some(next)
    }

    /// What a connection that opens with `bytes` is for. `None` turns it away.
    pub fn direct(&mut self, bytes: &[u8; HELLO_BYTES]) -> Option<Errand> {
        let (hello, _) = Hello::read_from_prefix(bytes).ok()?;
        let (caller, callee) = (hello.caller.get(), hello.callee.get());
        let (neighbour, pass) = match hello.purpose {
            _ if hello.version != WIRE_VERSION => return None,
            // Only the callee can check these.
            FOR_DATA | FOR_TETHER => {
                let (neighbour, is_callee) = self.next(hello.job, caller, callee)?;
                let is_tether = hello.purpose == FOR_TETHER;
                return Some(Errand::Onward { neighbour, is_callee, is_tether });
            }
            FOR_CONDUIT => {
                let job = self.jobs.get(&hello.job)?;
                let rank = job.ranks.get(&Rank(caller));
                (rank.filter(|it| it.incarnation == hello.incarnation.get())?.neighbour?, &job.pass)
            }
            FOR_TRUNK => (*self.gateways.get(&MachineId(caller))?, &self.pass),
            _ => return None,
        };
        let last = &mut self.neighbours[neighbour].last_hello;
        let is_proven =
            callee == self.own.0 && hello.number > *last && is_signed(bytes, hello, pass);
        is_proven.then(|| {
            *last = hello.number.get();
            Errand::Conduit(neighbour)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::conduit::signed;
    use zerocopy::{FromZeros, IntoBytes};

    const JOB: [u8; 6] = [1; 6];
    const PASS: JobKey = JobKey([2; 32]);

    /// The gateway, machine 2, between the ranks 0 and 1 on the machines of their numbers.
    fn table() -> Table {
        let mut atlas = Atlas::of_hosts(["a", "b", "g"].map(String::from));
        (atlas.machines[1].zone, atlas.strands) =
            (1, [((0, 1), vec![vec![vec![MachineId(2)]]])].into());
        let way = Way { address: ([192, 0, 2, 1], 1).into(), interface: 1, datagram_limit: 1400 };
        let neighbour = Neighbour { way, has_conduit: true, takes_batches: false, last_hello: 0 };
        let resident = |it: u32| {
            (
                Rank(it),
                Resident { machine: MachineId(it), incarnation: 7, neighbour: Some(it as usize) },
            )
        };
        Table {
            atlas: atlas.into(),
            own: MachineId(2),
            pass: JobKey([3; 32]),
            jobs: HashMap::from_iter([(
                JOB,
                Job { pass: PASS, ranks: (0..2).map(resident).collect() },
            )]),
            gateways: HashMap::default(),
            neighbours: (0..2).map(|it| (it, neighbour)).collect(),
        }
    }

    #[test]
    fn only_what_goes_between_a_jobs_ranks_in_two_networks_is_passed_on() {
        let next = |job, from: u32, to: u32, len| {
            let (source, destination) = (from.into(), to.into());
            let header =
                Header { version: WIRE_VERSION, job, source, destination, ..Header::new_zeroed() };
            table().forward(&header.as_bytes()[..len])
        };
        assert_eq!([next(JOB, 0, 1, 32), next(JOB, 1, 0, 32)], [Some(1), Some(0)]);
        let refused = [
            next([9; 6], 0, 1, 32),
            next(JOB, 0, 0, 32),
            next(JOB, 0, u32::MAX, 32),
            next(JOB, 2, 1, 32),
            next(JOB, 0, 1, 31),
        ];
        assert_eq!(refused, [None; 5]);
    }

    #[test]
    fn a_conduit_opens_once_for_each_hello_that_has_the_pass() {
        let mut table = table();
        let (caller, callee, incarnation, number) = (1.into(), 2.into(), 7.into(), 5.into());
        let hello = Hello {
            version: WIRE_VERSION,
            purpose: FOR_CONDUIT,
            job: JOB,
            caller,
            callee,
            incarnation,
            number,
        };
        for bit in 0..HELLO_BYTES * 8 {
            let mut damaged = signed(hello, &PASS);
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!matches!(table.direct(&damaged), Some(Errand::Conduit(_))));
        }
        assert_eq!(table.direct(&signed(hello, &JobKey([3; 32]))), None);
        assert_eq!(table.direct(&signed(hello, &PASS)), Some(Errand::Conduit(1)));
        assert_eq!(table.direct(&signed(hello, &PASS)), None);
    }
}
