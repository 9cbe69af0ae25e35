//! A job's module in a daemon: how a rank asks for one, and the module's own end of the lanes.
//!
//! The first rank of each host asks its daemon, and puts what it is offered on its card. The
//! first offers become the job's active module and its standby, and take the ranks after the last.
//! A module lasts as long as the connection on which it was asked for.

use super::Devices;
use super::geography::Geography;
use super::network::Company;
use crate::line::Line;
use crate::protocol::Engine;
use crate::{Driver, Gone, Result, Settings};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::seal::{Party, module_key};
use unisono_drivers::{Flush, Nanos, Transport, random};
use unisono_uapi::control::{Card, FromRank, ModuleCard, ModuleOrders, ModuleWish, Plan, ToRank};
use unisono_uapi::status::Place;
use unisono_uapi::{MOST_MODULES, Rank};

/// With fewer hosts, their modules exchange and need no root.
const FEWEST_HOSTS: usize = 3;
/// How long `init` waits for a daemon that may be stopped.
const PATIENCE: Duration = Duration::from_secs(1);
const CARDS_PER_MESSAGE: usize = 64;

/// Asks the host's daemon for a module, if this rank is the one to. Returns the line and the offer.
pub fn ask(rank: Rank, plan: &Plan, settings: &Settings) -> Option<(Line, ModuleCard)> {
    let host = plan.host_of[rank.index()];
    let is_first = !plan.host_of[..rank.index()].contains(&host);
    let is_useful = is_first
        && plan.host_of.iter().collect::<foldhash::HashSet<_>>().len() >= FEWEST_HOSTS
        && matches!(settings.driver, None | Some(Driver::Xdp | Driver::Udp | Driver::Tcp));
    let mut line = Line::to_daemon(settings.daemon.as_ref().filter(|_| is_useful)?).ok()?;
    let is_tcp = settings.driver == Some(Driver::Tcp);
    line.send(&FromRank::WantModule(ModuleWish { is_sealed: settings.seal, is_tcp }));
    match line.wait(Some(Instant::now() + PATIENCE)) {
        Ok(ToRank::Module(card)) => Some((line, card)),
        _ => None,
    }
}

/// The modules that a job uses.
pub struct Modules(Vec<(Rank, ModuleCard)>);

impl Modules {
    /// Chooses among the offers on `cards`, as every rank does.
    pub fn choose(cards: &[Card]) -> Self {
        let offers = (0..)
            .map(Rank)
            .zip(cards)
            .filter_map(|(rank, card)| Some((rank, *card.module.clone()?)));
        // A module has no RDMA, and would be slower than one inside a member.
        let has_rdma =
            cards.iter().flat_map(|card| &card.net).any(|net| !net.rdma_ports.is_empty());
        Self(offers.take(if has_rdma { 0 } else { MOST_MODULES as usize }).collect())
    }

    /// How many there are.
    pub fn count(&self) -> u32 {
        self.0.len() as u32
    }

    /// Tells the module that this rank has asked for who its peers are. Returns the line if it is
    /// one of the chosen, to be held as long as the rank is in the job.
    pub fn brief(&self, mut line: Line, rank: Rank, plan: &Plan, cards: &[Card]) -> Option<Line> {
        let (size, index) = (cards.len() as u32, self.0.iter().position(|it| it.0 == rank)?);
        let place = Place { job: plan.job, size, rank: Rank(size + index as u32) };
        line.send(&FromRank::ModuleOrders(ModuleOrders { place, key: module_key(&plan.key) }));
        let is_near = plan.host_of.iter().map(|host| *host == plan.host_of[rank.index()]);
        let peers: Vec<_> = cards.iter().cloned().zip(is_near).collect();
        peers
            .chunks(CARDS_PER_MESSAGE)
            .for_each(|some| line.send(&FromRank::ModulePeers(some.into())));
        // It answers once it has them all. If it does not, the members will do without it.
        line.wait::<ToRank>(Some(Instant::now() + 10 * PATIENCE)).is_ok().then_some(line)
    }

    /// Meets each. Returns those that are out of reach, for the members to do without.
    pub fn meet(&self, lanes: &mut Lanes, rank: Rank, plan: &Plan) -> Vec<(Rank, Gone)> {
        let ranks = (plan.host_of.len() as u32..).map(Rank);
        let meet = |(module, (asker, card)): (Rank, &(Rank, ModuleCard))| {
            let is_near = plan.host_of[asker.index()] == plan.host_of[rank.index()];
            let party = Party { rank: module, incarnation: card.incarnation };
            let why =
                lanes.meet_by_network(module, |net| net.meet(party, &card.net, is_near)).err()?;
            Some((module, Gone::Broken(why.into())))
        };
        ranks.zip(&self.0).filter_map(meet).collect()
    }
}

/// A module that has a port, and does not yet know its job.
pub struct Vacancy {
    devices: Devices,
    settings: Settings,
}

impl Vacancy {
    /// Opens the port, and returns the card that leads there.
    pub fn open(wish: ModuleWish) -> Result<(Self, ModuleCard)> {
        let driver = wish.is_tcp.then_some(Driver::Tcp);
        let settings =
            Settings { driver, seal: wish.is_sealed, daemon: None, ..Settings::default() };
        let nowhere = Geography::default();
        let company = Company::new(false, true, &nowhere, &settings);
        let devices = Devices::open(u64::from_le_bytes(random()?), company, 1, &settings)?;
        let Card { incarnation, net, .. } = devices.card.clone();
        let net = net.ok_or_else(|| crate::Error::Join("a module needs a network".into()))?;
        Ok((Self { devices, settings }, ModuleCard { incarnation, net }))
    }

    /// `peers` has each rank's card, and whether it is on this host.
    pub fn fill(
        self,
        ModuleOrders { place, key }: ModuleOrders,
        peers: &[(Card, bool)],
    ) -> Result<Served> {
        let modules = place.rank.0.checked_sub(place.size).filter(|&index| index < MOST_MODULES);
        let modules = modules.filter(|_| peers.len() == place.size as usize && place.size > 0);
        let modules =
            modules.ok_or_else(|| crate::Error::Join("no module has such a rank".into()))? + 1;
        let mut lanes = self.devices.into_lanes(place, modules, key, 1, &self.settings)?;
        let meet = |(rank, (card, is_near)): (Rank, &(Card, bool))| {
            let party = Party { rank, incarnation: card.incarnation };
            let meet = |card| lanes.meet_by_network(rank, |net| net.meet(party, card, *is_near));
            let met = card.net.as_ref().map(meet);
            (met != Some(Ok(()))).then_some(rank)
        };
        let unreachable: Vec<_> = (0..).map(Rank).zip(peers).filter_map(meet).collect();
        let mut engine =
            Engine::new(lanes, place.rank, &vec![0; (place.size + modules) as usize], None);
        engine.place(vec![0; peers.len()]);
        unreachable.into_iter().for_each(|rank| engine.peer_left(rank, Gone::Disconnected));
        Ok(Served(engine))
    }
}

/// A module at work for one job.
pub struct Served(Engine<Lanes>);

impl Served {
    /// Combines what has come. Returns whether there was anything.
    pub fn poll(&mut self) -> bool {
        self.0.progress_for_group()
    }

    /// Does the chores that cost system calls.
    pub fn attend(&mut self) {
        self.0.attend();
        self.0.progress(Flush::All);
    }

    /// Whether every result has reached its member.
    pub fn is_flushed(&self) -> bool {
        self.0.is_flushed()
    }

    /// Adds the descriptors to sleep on, and returns for how long at most. `disarm` must follow.
    pub fn arm(&mut self, descriptors: &mut Vec<RawFd>) -> Option<Nanos> {
        descriptors.extend(self.0.transport.descriptors());
        self.0.arm()
    }

    /// Undoes [`arm`](Self::arm).
    pub fn disarm(&mut self) {
        self.0.transport.disarm();
    }
}
