//! Joining a job: learning the plan, opening devices, and trading cards with the other ranks.

mod agent;
mod control;
mod daemon;
mod network;
mod pmi;
mod report;

pub use agent::Agent;
pub use control::Control;

use crate::protocol::Engine;
use crate::{Driver, Endpoint, Error, Result, Settings};
use rustix::net::SocketType;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::seal::{Identity, Party};
use unisono_drivers::shm::{Listener, Shm};
use unisono_drivers::{random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::*;
use unisono_uapi::status::Place;

pub fn join_from_environment(settings: &Settings) -> Result<Endpoint> {
    let Ok(name) = std::env::var(AGENT_VARIABLE) else {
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
        ToRank::Welcome(plan) if rank.index() < plan.host_of.len() => Some(plan),
        _ => None,
    })?;
    assemble(rank, &plan, Some(agent), None, settings)
}

fn assemble(
    rank: Rank,
    plan: &Plan,
    mut agent: Option<Agent>,
    pmi: Option<pmi::Session>,
    settings: &Settings,
) -> Result<Endpoint> {
    let incarnation = u64::from_le_bytes(random()?);
    let listener = Listener::bind(incarnation)?;
    let is_here = |peer: Rank| plan.host_of[peer.index()] == plan.host_of[rank.index()];
    let ranks = plan.host_of.len();
    let others = || (0..ranks as u32).map(Rank).filter(|&peer| peer != rank);
    let neighbours = others().filter(|&peer| is_here(peer)).count();
    let company =
        network::Company { has_neighbours: neighbours > 0, has_strangers: neighbours + 1 < ranks };
    let port = network::open_port(company, settings)?;
    let net = port.as_ref().map(|port| port.card().clone());
    let card = Card { incarnation, max_unmatched: settings.max_unmatched, net };
    let cards = match (&mut agent, pmi) {
        (None, None) => vec![card],
        (None, Some(session)) => session.trade(card)?,
        (Some(agent), _) => agent.ask(&FromRank::Card(card), |answer| match answer {
            ToRank::Directory(cards) if cards.len() == plan.host_of.len() => Some(cards),
            _ => None,
        })?,
    };
    let own = Party { rank, incarnation };
    let identity = Identity { job: plan.job, key: plan.key.clone(), own, is_sealed: settings.seal };
    let net = port.map(|port| network::connect(port, identity, ranks, settings)).transpose()?;
    let mut lanes =
        Lanes::new(Shm::new(listener, plan.job, rank, ranks, neighbours + 1)?, net, ranks);
    for peer in others() {
        let met = lanes.meet(peer, &cards[peer.index()], is_here(peer));
        met.map_err(|why| Error::Join(format!("rank {peer} is out of reach: {why}")))?;
    }
    let may_bypass = matches!(settings.driver, None | Some(Driver::Xdp));
    match lanes.net_mut().filter(|_| may_bypass).map(|net| network::bypass_alone(net, settings)) {
        None => {}
        // It ends with the process.
        Some(Ok(lease)) => std::mem::forget(lease),
        Some(Err(why)) if settings.driver.is_some() => {
            return Err(Error::Join(format!("rank {rank} cannot use the xdp driver: {why}")));
        }
        Some(Err(why)) => {
            let notice = format!("using udp, not xdp: {why}");
            match &mut agent {
                Some(agent) => agent.tell(&FromRank::Notice(notice)),
                None => pmi::notify(rank, plan, &notice),
            }
        }
    }
    let limits: Vec<_> = cards.iter().map(|card| card.max_unmatched).collect();
    let engine = Engine::new(lanes, rank, &limits, settings.bulk);
    let size = cards.len() as u32;
    let is_launched = agent.is_some() || size > 1;
    let mut control = Control::new(Place { job: plan.job, size, rank }, agent)?;
    if is_launched {
        control.visit_daemon(settings)?;
    }
    Endpoint::new(rank, size, engine, control, settings)
}
