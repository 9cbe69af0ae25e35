//! Joining a job by its name, and keeping track of who holds its other ranks.

use super::geography::Geography;
use super::network::Company;
use super::{Control, Devices, bypass::Bypass};
use crate::line::Line;
use crate::protocol::Engine;
use crate::{Driver, Endpoint, Error, Gone, Result, Settings};
use foldhash::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::random;
use unisono_uapi::control::{FromRank, JobKey, RANK_VARIABLE, SIZE_VARIABLE, ToRank};
use unisono_uapi::named::{Admission, Application, JOB_VARIABLE, PeerNews};
use unisono_uapi::status::Presence;
use unisono_uapi::{MAX_RANKS, Rank};

/// Longer than a daemon takes to give up on an application.
const PATIENCE: Duration = Duration::from_secs(20);

/// A job that separately started processes join, leave and join again, through their hosts' daemons.
///
/// ```no_run
/// let endpoint = unisono::NamedJob::new("quotes", 64).ranks(1..64).join()?;
/// endpoint.send(0, 0, b"hello")?; // Waits until rank 0 has come.
/// # Ok::<(), unisono::Error>(())
/// ```
///
/// While a rank is vacant after its holder has left, operations that need it fail with
/// [`Error::PeerGone`]. [`Endpoint::await_peer`] waits for the next holder.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `join`"]
pub struct NamedJob {
    name: String,
    size: u32,
    ranks: Range<u32>,
}

impl NamedJob {
    /// This user's job called `name`. All its processes must give the same `size`.
    pub fn new(name: impl Into<String>, size: u32) -> Self {
        Self { name: name.into(), size, ranks: 0..size }
    }

    /// Asks for this rank, in place of the first that is free.
    pub fn rank(self, rank: impl Into<Rank>) -> Self {
        let rank = rank.into().0.min(u32::MAX - 1);
        self.ranks(rank..rank + 1)
    }

    /// Asks for the first of these ranks that is free.
    pub fn ranks(self, ranks: Range<u32>) -> Self {
        Self { ranks, ..self }
    }

    /// Joins, with the settings of the environment. It does not wait for the other ranks.
    pub fn join(&self) -> Result<Endpoint> {
        self.join_with(&Settings::from_environment()?)
    }

    /// Like [`join`](Self::join), with settings that the program chose.
    pub fn join_with(&self, settings: &Settings) -> Result<Endpoint> {
        let socket = settings.daemon.as_ref().ok_or_else(|| {
            Error::Join("a named job needs a daemon, and the daemon setting is off".into())
        })?;
        let mut line = Line::to_daemon(socket).map_err(|error| {
            let path = socket.display();
            Error::Join(format!("nothing answers at {path} ({error}): start `unisono daemon`"))
        })?;
        let incarnation = u64::from_le_bytes(random()?);
        let Admission { ticket, key, chart } = self.apply(&mut line, incarnation)?;
        if key.is_none() && !matches!(settings.driver, None | Some(Driver::Shm)) {
            let why = "under a daemon with no cluster key, a named job has only the shm driver";
            return Err(Error::Join(why.into()));
        }
        let has_strangers = key.is_some() && settings.driver != Some(Driver::Shm);
        let geography = Geography::new(ticket.rank, chart.map(|chart| *chart))?;
        let (company, roll) = (
            Company::new(true, has_strangers, &geography, settings),
            Roll::new(ticket.rank, settings),
        );
        let settings = &company.complete(settings);
        let mut devices = Devices::open(incarnation, company, ticket.size, settings)?;
        let notices = std::mem::take(&mut devices.notices);
        let (place, card) = (ticket.place(), devices.card.clone());
        // With no port, nothing is sealed.
        let key = key.unwrap_or(JobKey([0; 32]));
        let lanes = devices.into_lanes(place, 0, key, place.size as usize, settings)?;
        let limits = vec![settings.max_unmatched; place.size as usize];
        let mut engine = Engine::new(lanes, place.rank, &limits, settings.bulk);
        engine.core.await_all();

        let mut control = Control::new(place, None, Bypass::new(&card, settings), geography)?;
        notices.iter().for_each(|notice| control.notify(notice));
        let greeting = [FromRank::Resume(self.name.clone(), ticket), FromRank::Card(card)];
        line.send(&greeting[1]);
        control.enrol(socket, line, &greeting, roll)?;
        control.lead_to_names(&mut engine)?;
        Endpoint::new(place.rank, place.size, engine, control, settings)
    }

    fn apply(&self, line: &mut Line, incarnation: u64) -> Result<Admission> {
        let Self { name, size, ranks } = self.clone();
        line.send(&FromRank::Apply(Application { name, size, ranks, incarnation }));
        let is_sound = |Admission { ticket, .. }: &Admission| {
            ticket.size == size && size <= MAX_RANKS && ticket.rank.0 < size
        };
        Err(Error::Join(match line.wait(Some(Instant::now() + PATIENCE)) {
            Ok(ToRank::Admitted(admission)) if is_sound(&admission) => return Ok(admission),
            Ok(ToRank::Rejected(why)) => why,
            Ok(_) => "the daemon's answer makes no sense".into(),
            Err(error) => format!("asking the daemon failed: {error}"),
        }))
    }

    /// The job that the environment names, if any.
    pub(super) fn from_environment() -> Result<Option<Self>> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let number = |name| {
            let bad = |text| Error::Setting(format!("{name} takes a number, not {text:?}"));
            variable(name).map(|text| text.trim().parse::<u32>().map_err(|_| bad(text))).transpose()
        };
        let Some(name) = variable(JOB_VARIABLE) else { return Ok(None) };
        let size = number(SIZE_VARIABLE)?.ok_or_else(|| {
            Error::Setting(format!(
                "{JOB_VARIABLE} needs {SIZE_VARIABLE}, the job's number of ranks"
            ))
        })?;
        Ok(Some(number(RANK_VARIABLE)?.into_iter().fold(Self::new(name, size), Self::rank)))
    }
}

/// The processes that have held the other ranks.
#[derive(Debug)]
pub struct Roll {
    rank: Rank,
    /// The epoch and incarnation of each rank's latest holder.
    holders: HashMap<Rank, (u64, u64)>,
    /// Every incarnation ever met. Meeting one again would use its keys' nonces again.
    met: HashSet<u64>,
    needs_queue: bool,
    has_had_answer: bool,
}

impl Roll {
    fn new(rank: Rank, settings: &Settings) -> Self {
        let (holders, met) = Default::default();
        let needs_queue = settings.driver == Some(Driver::Xdp);
        Self { rank, holders, met, needs_queue, has_had_answer: false }
    }

    pub fn hear(&mut self, news: PeerNews, engine: &mut Engine<Lanes>, geography: &mut Geography) {
        match news {
            PeerNews::Gateways(gateways) => geography.hear_of_gateways(gateways),
            PeerNews::Came { rank, epoch, card, is_near } => {
                let is_peer = rank != self.rank && engine.core.check_rank(rank).is_ok();
                if !is_peer
                    || !self.seat(rank, (epoch, card.incarnation), engine.core.presence(rank))
                {
                    return;
                }
                match engine.core.presence(rank) {
                    Presence::Awaited => {}
                    Presence::Gone => engine.peer_left(rank, Gone::Disconnected),
                    Presence::Present => {
                        engine.peer_left(rank, Gone::Broken("another process has its rank".into()))
                    }
                }
                geography.receive(engine, rank, &card, is_near);
            }
            PeerNews::Went { rank, incarnation, departure } => {
                if self.holders.get(&rank).is_some_and(|holder| holder.1 == incarnation) {
                    engine.peer_left(rank, departure.into());
                }
            }
        }
    }

    /// Makes `holder` the rank's, unless it is old news: a restarted daemon tells of all that it
    /// learns, even of those that went before this process came. Only a holder that is present
    /// stands in the way, as a slow clock can order a newcomer before one that is long gone.
    fn seat(&mut self, rank: Rank, holder: (u64, u64), sitting: Presence) -> bool {
        let is_earlier = self.holders.get(&rank).is_some_and(|latest| holder < *latest);
        let is_news = !(is_earlier && sitting == Presence::Present) && self.met.insert(holder.1);
        if is_news {
            self.holders.insert(rank, holder);
        }
        is_news
    }

    /// The daemon has answered a request for a queue. Only once a peer on another host has come is
    /// there one to ask for, so this is the first chance to say why there is none, or to fail.
    pub fn note_lack_of_queue(&mut self, lack: Option<&str>) -> Result<(), String> {
        let is_first = !std::mem::replace(&mut self.has_had_answer, true);
        match lack.filter(|_| is_first) {
            Some(why) if self.needs_queue => {
                return Err(format!("it cannot use the xdp driver: {why}"));
            }
            Some(why) => _ = writeln!(std::io::stderr(), "unisono: using udp, not xdp: {why}"),
            None => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_news_of_an_earlier_holder_does_not_unseat_the_present_one() {
        let (mut roll, rank) = (Roll::new(Rank(0), &Settings::default()), Rank(1));
        assert!(roll.seat(rank, (200, 7), Presence::Awaited));
        assert!(!roll.seat(rank, (100, 9), Presence::Present));
        assert!(!roll.seat(rank, (200, 7), Presence::Present));
        assert!(roll.seat(rank, (300, 3), Presence::Present));
        assert!(!roll.seat(rank, (200, 7), Presence::Gone), "its keys would be used again");
        assert!(roll.seat(rank, (50, 4), Presence::Gone), "its host's clock is slow");
    }
}
