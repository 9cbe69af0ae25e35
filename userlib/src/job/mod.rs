//! Joining a job: learning the plan, opening devices, and trading cards with the other ranks.

mod agent;
mod bypass;
mod control;
mod daemon;
mod denials;
mod geography;
pub mod module;
mod named;
mod network;
mod pmi;
mod rdma;
mod report;
mod spawn;
mod stewardship;
mod wire;

pub use agent::Agent;
pub use control::Control;
pub use geography::{Location, Node};
pub use named::NamedJob;
pub use spawn::Spawn;

use crate::protocol::Engine;
use crate::{Driver, Endpoint, Error, Result, Settings};
use bypass::Bypass;
use geography::Geography;
use network::Company;
use rustix::net::SocketType;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::net::{Net, Port};
use unisono_drivers::seal::{Identity, Party};
use unisono_drivers::shm::{Listener, Shm};
use unisono_drivers::verbs::Ports;
use unisono_drivers::{Nanos, random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::*;
use unisono_uapi::net::NetCard;
use unisono_uapi::status::Place;

/// How long `init` waits for an AF_XDP queue: if it could do without, and if not.
const QUEUE_PATIENCE: Nanos = 3_000_000_000;
const NEEDED_QUEUE_PATIENCE: Nanos = 20_000_000_000;

pub fn join_from_environment(settings: &Settings) -> Result<Endpoint> {
    let Ok(name) = std::env::var(AGENT_VARIABLE) else {
        if let Some(job) = NamedJob::from_environment()? {
            return job.join_with(settings);
        }
        return match pmi::Session::open()? {
            Some((session, plan)) => assemble(session.rank(), &plan, None, Some(session), settings),
            None => assemble(Rank(0), &Plan::new(random()?, vec![0]), None, None, settings),
        };
    };
    let rank = std::env::var(RANK_VARIABLE).ok().and_then(|rank| rank.parse().ok());
    let (Ok(name), Some(rank)) = (name.parse(), rank) else {
        return Err(Error::Join(format!(
            "{AGENT_VARIABLE} or {RANK_VARIABLE} is not as `unisono run` set it"
        )));
    };
    let socket = unix::connect(name, SocketType::STREAM).map_err(|errno| {
        Error::Join(format!("no agent of this user answers in this network namespace: {errno}"))
    })?;
    join(Rank(rank), Agent::new(socket), settings)
}

pub fn join(rank: Rank, mut agent: Agent, settings: &Settings) -> Result<Endpoint> {
    let plan = agent.ask(&FromRank::Join(rank), |answer| match answer {
        ToRank::Welcome(plan) if rank.index() < plan.host_of.len() || plan.home.is_some() => {
            Some(plan)
        }
        _ => None,
    })?;
    assemble(rank, &plan, Some(agent), None, settings)
}

/// What a rank opens before it knows its peers, and the card that leads there.
struct Devices {
    listener: Listener,
    port: Option<Port>,
    rdma: Option<Ports>,
    card: Card,
    /// What the user should know of the choices made.
    notices: Vec<String>,
    has_gateways: bool,
}

impl Devices {
    fn open(
        incarnation: u64,
        company: Company<'_>,
        size: u32,
        settings: &Settings,
    ) -> Result<Self> {
        let (listener, mut notices) = (Listener::bind(incarnation)?, Vec::new());
        let rdma = rdma::open_ports(company, size as usize, settings, &mut notices)?;
        let port = network::open_port(company, rdma.is_some(), settings)?;
        let rdma_ports = rdma.as_ref().map(Ports::cards).unwrap_or_default();
        let net = port.as_ref().map(|port| NetCard { rdma_ports, ..port.card().clone() });
        let max_unmatched = settings.max_unmatched;
        let card = Card {
            incarnation,
            max_unmatched,
            net,
            module: None,
            machine: company.geography.own(),
        };
        Ok(Self {
            listener,
            port,
            rdma,
            card,
            notices,
            has_gateways: company.geography.has_gateways(),
        })
    }

    /// Lanes on which no peer is met yet, with room for `further` peers after the job's ranks.
    fn into_lanes(
        self,
        Place { job, size, rank }: Place,
        further: u32,
        key: JobKey,
        ranks_on_host: usize,
        settings: &Settings,
    ) -> Result<Lanes> {
        let (own, ranks) =
            (Party { rank, incarnation: self.card.incarnation }, (size + further) as usize);
        let identity = Identity { job, key, own, ranks: size, is_sealed: settings.seal };
        let far = network::connect(self.port, self.rdma, identity, ranks, settings)?;
        let shm = Shm::new(self.listener, job, rank, ranks, ranks_on_host)?;
        let mut lanes = Lanes::new(shm, far, ranks);
        lanes.net_mut().filter(|_| self.has_gateways).map(Net::expect_detours).transpose()?;
        Ok(lanes)
    }
}

/// Joins a job whose ranks all start together, as one of them or as a spawned one.
fn assemble(
    rank: Rank,
    plan: &Plan,
    mut agent: Option<Agent>,
    pmi: Option<pmi::Session>,
    settings: &Settings,
) -> Result<Endpoint> {
    let home = plan.home.as_deref();
    let host = home.map_or_else(|| plan.host_of[rank.index()], |home| home.host);
    let is_here = |peer: Rank| plan.host_of[peer.index()] == host;
    let place = Place { job: plan.job, size: plan.host_of.len() as u32, rank };
    let others = || (0..place.size).map(Rank).filter(|&peer| peer != rank);
    let chart =
        home.map_or_else(|| geography::chart_of_hosts(&plan.host_of, host), |it| it.chart.clone());
    let mut geography = Geography::new(rank, Some(chart))?;
    let (is_guest, has_strangers) = (rank.0 >= place.size, !others().all(is_here));
    let may_spread = home.is_some_and(|it| it.may_spread) && settings.driver != Some(Driver::Shm);
    // A guest on a job's only host must open what the others there have.
    let company = Company::new(place.size > 1, has_strangers || may_spread, &geography, settings);
    let needs_queue = settings.driver == Some(Driver::Xdp);
    let settings = &company.complete(settings);
    let mut devices = Devices::open(u64::from_le_bytes(random()?), company, place.size, settings)?;
    let mut notices = std::mem::take(&mut devices.notices);
    let (card, bypass) = (devices.card.clone(), Bypass::new(&devices.card, settings));
    notices.extend(denials::notices(company, settings));
    // A module in a daemon is reached through no gateway.
    let may_have_module = !is_guest && !geography.has_gateways();
    let (module_line, module) =
        may_have_module.then(|| module::ask(rank, plan, settings)).flatten().unzip();
    let card = Card { module: module.map(Box::new), ..card };
    let is_launched = agent.is_some() || pmi.is_some();
    let cards = match (&mut agent, pmi) {
        (None, None) => vec![card],
        (None, Some(session)) => session.trade(card)?,
        (Some(agent), _) => agent.ask(&FromRank::Card(card), |answer| match answer {
            ToRank::Directory(cards) if cards.len() == plan.host_of.len() => Some(cards),
            _ => None,
        })?,
    };
    let modules = module::Modules::choose(if is_guest { &[] } else { &cards });
    let module_line = module_line.and_then(|line| modules.brief(line, rank, plan, &cards));
    let further = if is_guest { rank.0 + 1 - place.size } else { modules.count() };
    let ranks_on_host = plan.host_of.iter().filter(|&&it| it == host).count();
    let mut lanes =
        devices.into_lanes(place, further, plan.key.clone(), ranks_on_host, settings)?;
    for peer in others() {
        let met = geography.meet(&mut lanes, peer, &cards[peer.index()], is_here(peer));
        met.map_err(|why| Error::Join(format!("rank {peer} is out of reach: {why}")))?;
    }
    let unreachable = modules.meet(&mut lanes, rank, plan);
    let mut limits: Vec<_> = cards.iter().map(|card| card.max_unmatched).collect();
    limits
        .resize((place.size + further) as usize, if is_guest { settings.max_unmatched } else { 0 });
    let mut engine = Engine::new(lanes, rank, &limits, settings.bulk);
    engine.place(plan.host_of.clone());
    engine.place_in_zones(geography.zones_of(&cards));
    unreachable.into_iter().for_each(|(module, cause)| engine.peer_left(module, cause));

    let mut control = Control::new(place, agent, bypass, geography)?;
    control.module_line = module_line;
    control.records_traffic = home.is_some_and(|home| home.records_traffic);
    control.lead_to_names(&mut engine)?;
    if let Some(socket) = settings.daemon.as_ref().filter(|_| is_launched) {
        control.visit(socket)?;
    }
    let patience = if needs_queue { NEEDED_QUEUE_PATIENCE } else { QUEUE_PATIENCE };
    notices.extend(
        match has_strangers.then(|| control.procure_queue(&mut engine, patience)).flatten() {
            Some(why) if needs_queue => {
                return Err(Error::Join(format!("rank {rank} cannot use the xdp driver: {why}")));
            }
            Some(why) => vec![format!("using udp, not xdp: {why}")],
            None => bypass::shortfalls(&engine.transport),
        },
    );
    notices.iter().for_each(|notice| control.notify(notice));
    Endpoint::new(rank, place.size, engine, control, settings)
}
