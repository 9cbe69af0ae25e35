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
use crate::{Endpoint, Error, Result, Settings};
use rustix::net::SocketType;
use unisono_drivers::lanes::Lanes;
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
    let network = network::Network::open(rank, plan, settings)?;
    let net = network.as_ref().map(network::Network::card).transpose()?;
    let card = Card { incarnation, max_unmatched: settings.max_unmatched, net };
    let cards = match (&mut agent, pmi) {
        (None, None) => vec![card],
        (None, Some(session)) => session.trade(card)?,
        (Some(agent), _) => agent.ask(&FromRank::Card(card), |answer| match answer {
            ToRank::Directory(cards) if cards.len() == plan.host_of.len() => Some(cards),
            _ => None,
        })?,
    };
    network::check_agreement(rank, plan, &cards)?;
    let mut notify = |notice| match &mut agent {
        Some(agent) => agent.tell(&FromRank::Notice(notice)),
        None => pmi::notify(rank, plan, &notice),
    };
    let net = network.map(|network| network.connect(&cards, &mut notify)).transpose()?;
    let is_near = |peer: usize| net.as_ref().is_none_or(|(_, is_remote)| !is_remote[peer]);
    let names: Vec<_> = cards
        .iter()
        .enumerate()
        .map(|(peer, card)| is_near(peer).then_some(card.incarnation))
        .collect();
    let lanes = Lanes::new(Shm::new(listener, plan.job, rank, &names)?, net);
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
