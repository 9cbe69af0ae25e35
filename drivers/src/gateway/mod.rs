//! A gateway, which passes frames between networks and holds no key that opens them.
//!
//! It sends each datagram on by its header, through AF_XDP, UDP or a conduit, and joins each TCP
//! connection to one of its own. The ranks at the ends repair whatever it loses, so it keeps no
//! queue to speak of, and may die at any time.

mod lobby;
mod splices;
mod table;

use crate::net::{Map, Port};
use crate::tcp::conduit::Conduits;
use crate::udp::Udp;
use crate::xdp::{Grant, Queue};
use crate::{Nanos, unix};
use lobby::Lobby;
use splices::{Purpose, Splices};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use table::{Errand, Job, Neighbour, Resident, Table};
use unisono_uapi::atlas::{Atlas, MachineId};
use unisono_uapi::control::JobKey;
use unisono_uapi::net::{Driver, NetCard};
use unisono_uapi::packet::{MAX_DATAGRAM, job_on_wire};
use unisono_uapi::status::GatewayReport;
use unisono_uapi::stream::{FOR_TRUNK, Hello};
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::FromZeros;

/// Datagrams passed on between flushes.
const BATCH: usize = 64;
/// While datagrams come and connections are idle, polls between looks at the latter.
const POLLS_PER_LOOK: u32 = 64;
/// How often overdue connections are ended.
const ROUND: Nanos = 250_000_000;
/// The most interfaces on which it takes an AF_XDP queue.
const MOST_QUEUES: usize = 8;

/// A gateway, for any number of jobs.
#[derive(Debug)]
pub struct Gateway {
    table: Table,
    map: Map,
    card: NetCard,
    udp: Udp,
    queues: Vec<Queue>,
    /// The interfaces that lead to a neighbour with AF_XDP, and those of them asked for already.
    wanted: [BTreeSet<u32>; 2],
    conduits: Conduits,
    lobby: Lobby,
    splices: Splices,
    datagram: Box<[u8]>,
    /// Which device is asked first, so that none starves the others.
    turn: usize,
    is_in_burst: bool,
    /// Whether a connection has moved since the last datagram.
    favours_splices: bool,
    polls: u32,
    next_round: Nanos,
    /// The neighbour whose hardware address was last looked up again.
    checked: usize,
    report: GatewayReport,
}

impl Gateway {
    /// The gateway of the machine `own`, on `port`. Other gateways must have the same `pass`.
    pub fn new(port: Port, atlas: Arc<Atlas>, own: MachineId, pass: JobKey) -> io::Result<Self> {
        let (jobs, gateways, neighbours) = Default::default();
        Ok(Self {
            table: Table { atlas, own, pass, jobs, gateways, neighbours },
            udp: Udp::new(port.udp, !port.card.may_bypass)?,
            lobby: Lobby::new(port.listener)?,
            map: port.map,
            card: port.card,
            queues: Vec::new(),
            wanted: Default::default(),
            conduits: Conduits::new()?,
            splices: Splices::new()?,
            datagram: vec![0; MAX_DATAGRAM].into(),
            turn: 0,
            is_in_burst: false,
            favours_splices: true,
            polls: 0,
            next_round: 0,
            checked: 0,
            report: GatewayReport::default(),
        })
    }

    /// Lists the owner of `card` as a neighbour, if its machine shares a network with this one.
    fn add_neighbour(
        &mut self,
        machine: MachineId,
        card: &NetCard,
        has_conduit: impl FnOnce(Option<Driver>) -> bool,
    ) -> Result<Option<usize>, String> {
        let Table { atlas, own, neighbours, .. } = &mut self.table;
        let network = atlas.network_between(*own, machine).filter(|_| machine != *own);
        let Some(network) = network else { return Ok(None) };
        let (way, has_conduit) = (self.map.ways(card, false)?[0], has_conduit(network.driver));
        if card.may_bypass
            && self.card.may_bypass
            && matches!(network.driver, None | Some(Driver::Xdp))
        {
            self.wanted[0].insert(way.interface);
        }
        let takes_batches = !card.may_bypass;
        let number =
            neighbours.insert(Neighbour { way, has_conduit, takes_batches, last_hello: 0 });
        for queue in &mut self.queues {
            queue.grow(neighbours.capacity());
            queue.doubt(Rank(number as u32));
        }
        Ok(Some(number))
    }

    fn remove_neighbour(&mut self, number: Option<usize>) {
        if let Some(number) = number {
            self.table.neighbours.remove(number);
            self.conduits.close(number as u32);
        }
    }

    /// Takes on another gateway, in place of any earlier one of its machine, or says why it is out of reach.
    pub fn meet_gateway(&mut self, machine: MachineId, card: &NetCard) -> Result<(), String> {
        let earlier = self.table.gateways.remove(&machine);
        self.remove_neighbour(earlier);
        let added = self.add_neighbour(machine, card, |driver| driver == Some(Driver::Tcp))?;
        let Some(number) = added else { return Ok(()) };
        let Table { own, pass, gateways, neighbours, .. } = &mut self.table;
        gateways.insert(machine, number);
        if neighbours[number].has_conduit && *own < machine {
            let (caller, callee) = (own.0.into(), machine.0.into());
            let hello = Hello {
                version: WIRE_VERSION,
                purpose: FOR_TRUNK,
                caller,
                callee,
                ..Hello::new_zeroed()
            };
            self.conduits.call(number as u32, neighbours[number].way.address, hello, pass);
        }
        Ok(())
    }

    /// Forwards for a rank of `job` from now on, in place of any earlier holder, or says why it is
    /// out of reach. `pass` is the job's [`gateway_pass`](crate::seal::gateway_pass).
    pub fn meet(
        &mut self,
        (job, pass): (u64, &JobKey),
        (rank, incarnation): (Rank, u64),
        machine: MachineId,
        card: &NetCard,
    ) -> Result<(), String> {
        self.forget(job, rank);
        let neighbour = self.add_neighbour(machine, card, |_| !card.has_datagrams)?;
        let entry = self.table.jobs.entry(job_on_wire(job));
        let job = entry.or_insert_with(|| Job { pass: pass.clone(), ranks: Default::default() });
        job.ranks.insert(rank, Resident { machine, incarnation, neighbour });
        Ok(())
    }

    /// Forwards no more for a rank.
    pub fn forget(&mut self, job: u64, rank: Rank) {
        let (jobs, job) = (&mut self.table.jobs, job_on_wire(job));
        let Some(Job { ranks, .. }) = jobs.get_mut(&job) else { return };
        let neighbour = ranks.remove(&rank).and_then(|resident| resident.neighbour);
        if ranks.is_empty() {
            jobs.remove(&job);
        }
        self.remove_neighbour(neighbour);
    }

    /// An interface that is worth an AF_XDP queue. Each is named once.
    pub fn next_wanted_interface(&mut self) -> Option<String> {
        let [wanted, asked] = &mut self.wanted;
        let unasked = wanted.iter().filter(|&&index| asked.insert(index));
        let mut names = unasked.filter_map(|&index| self.map.name_of(index));
        names.next().filter(|_| self.queues.len() < MOST_QUEUES).map(String::from)
    }

    /// The UDP socket, which proves to a [`Broker`](crate::xdp::Broker) whose port it is.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }

    /// Uses a granted queue from now on.
    pub fn adopt_queue(&mut self, grant: Grant) -> io::Result<()> {
        self.queues.push(Queue::adopt(grant, self.card.port, self.table.neighbours.capacity())?);
        self.udp.set_quickest(false);
        self.udp.use_ring();
        Ok(())
    }

    /// What it has done so far.
    pub fn report(&self) -> GatewayReport {
        GatewayReport {
            stream_bytes: self.splices.bytes,
            connections: self.splices.len() as u64,
            queues: self.queues.iter().map(|queue| queue.terms().interface.clone()).collect(),
            ..self.report
        }
    }

    /// Copies the next datagram from any device, and returns its length.
    #[inline]
    fn receive(&mut self) -> Option<usize> {
        let mut keep = |bytes: &[u8]| {
            let room = self.datagram.get_mut(..bytes.len());
            room.map(|room| room.copy_from_slice(bytes)).map_or(0, |()| bytes.len())
        };
        let devices = self.queues.len() + 2;
        for _ in 0..devices {
            let len = match self.queues.get_mut(self.turn) {
                Some(queue) => queue.recv(|_, bytes| keep(bytes)),
                None if self.turn == devices - 1 => {
                    self.udp.fetch().then(|| keep(self.udp.fetched().1))
                }
                None if self.conduits.is_empty() => None,
                None => self.conduits.recv().map(|(_, bytes)| keep(bytes)),
            };
            if len.is_some() {
                return len;
            }
            self.turn = (self.turn + 1) % devices;
        }
        None
    }

    #[inline]
    fn forward(&mut self, len: usize) {
        let datagram = &self.datagram[..len];
        let Some(number) = self.table.forward(datagram) else { return self.report.refused += 1 };
        let Neighbour { way, has_conduit, takes_batches, .. } = &self.table.neighbours[number];
        let (peer, fill) = (Rank(number as u32), |room: &mut [u8]| room.copy_from_slice(datagram));
        self.report.datagrams += 1;
        if *has_conduit {
            return self.conduits.send(peer.0, len, fill);
        }
        match self.queues.iter_mut().find_map(|it| it.reaches(peer, way, len).then_some(it)) {
            Some(queue) => queue.send(peer, len, fill),
            None => self.udp.send(way.address, len, *takes_batches, fill),
        }
    }

    fn flush(&mut self) {
        self.queues.iter_mut().for_each(Queue::flush);
        self.udp.flush();
        self.conduits.flush();
    }

    /// Passes on what has come. Returns whether there was anything.
    pub fn poll(&mut self) -> bool {
        // A lone datagram does not wait for a look at what might follow it.
        let most = if self.is_in_burst { BATCH } else { 1 };
        let count = (0..most).map_while(|_| self.receive().map(|len| self.forward(len))).count();
        self.is_in_burst = count > 0;
        if self.is_in_burst {
            self.flush();
            self.turn = (self.turn + usize::from(count == BATCH)) % (self.queues.len() + 2);
        }
        self.polls = (self.polls + 1) % POLLS_PER_LOOK;
        let is_worth_a_look = self.favours_splices || self.polls == 0 || self.splices.has_backlog();
        let has_spliced = is_worth_a_look && self.splices.len() > 0 && self.splices.poll();
        self.favours_splices = has_spliced || self.favours_splices && !self.is_in_burst;
        self.is_in_burst || has_spliced
    }

    /// Does what is too slow for every poll. Call it every hundred microseconds, and after a sleep.
    pub fn attend(&mut self, now: Nanos) {
        self.udp.expect();
        self.conduits.attend();
        self.flush();
        self.favours_splices = true;
        for (socket, hello) in self.lobby.attend(now) {
            match self.table.direct(&hello) {
                Some(Errand::Conduit(number)) => self.conduits.adopt(number as u32, socket),
                Some(Errand::Onward { neighbour, is_callee, is_tether }) => {
                    let next = self.table.neighbours[neighbour].way.address;
                    let opened =
                        self.splices.open(socket, &hello, next, Purpose { is_callee, is_tether });
                    self.report.refused += u64::from(opened.is_err());
                }
                None => self.report.refused += 1,
            }
        }
        if now >= self.next_round {
            self.next_round = now + ROUND;
            self.splices.on_time(now);
            // No silence tells a gateway that a hardware address is stale, so it checks each in turn.
            self.checked = (self.checked + 1) % self.table.neighbours.capacity().max(1);
            self.queues.iter_mut().for_each(|queue| queue.doubt(Rank(self.checked as u32)));
        }
    }

    /// Sleeps until something comes or `bell` is readable, after a poll has found nothing.
    pub fn sleep(&mut self, bell: BorrowedFd<'_>) {
        self.queues.iter_mut().for_each(Queue::arm);
        if self.udp.has_backlog() || self.splices.has_backlog() {
            return;
        }
        let round = (self.lobby.is_waiting() || self.splices.len() > 0).then_some(ROUND);
        let timeout = round.into_iter().chain(self.conduits.patience()).min();
        let mut descriptors = Vec::from(self.udp.descriptors());
        descriptors.extend([
            self.conduits.descriptor(),
            self.lobby.descriptor(),
            self.splices.descriptor(),
        ]);
        descriptors
            .extend(self.queues.iter().map(AsFd::as_fd).chain([bell]).map(|it| it.as_raw_fd()));
        // SAFETY: `self` and the caller keep them open.
        unsafe { unix::sleep_on(&descriptors, timeout) };
    }
}
