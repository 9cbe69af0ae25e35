//! How much each user may hold of a node, and how fast a client may ask.

use super::{Reason, Refusal, lock};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// New connections of one user each second, once twice its quota has come at once.
const CONNECTIONS_PER_SECOND: u32 = 1000;
/// Requests of one user at a time that involve the other daemons. More would crowd out their pings.
const TURNS: usize = 16;

/// What one user may hold at a time.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub connections: u32,
    pub queues: u32,
    pub modules: u32,
}

impl Default for Quota {
    fn default() -> Self {
        Self { connections: 1024, queues: 16, modules: 4 }
    }
}

impl Quota {
    pub const UNLIMITED: Self = Self { connections: u32::MAX, queues: u32::MAX, modules: 0 };
}

/// A token bucket.
pub struct Bucket {
    /// When it will be full again.
    full_at: Instant,
    interval: Duration,
    depth: Duration,
}

impl Bucket {
    /// A full bucket, which gives `burst` tokens at once and then `per_second`.
    pub fn new((burst, per_second): (u32, u32), now: Instant) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self { full_at: now, interval, depth: interval * burst }
    }

    pub fn take(&mut self, now: Instant) -> bool {
        let full_at = self.full_at.max(now) + self.interval;
        let has_token = full_at - now <= self.depth;
        if has_token {
            self.full_at = full_at;
        }
        has_token
    }
}

/// One of the things that a quota counts, given back when dropped.
pub struct Charge(#[expect(dead_code, reason = "it is held to be counted")] Arc<()>);

/// Counts its charges.
#[derive(Default)]
struct Meter(Arc<()>);

impl Meter {
    fn count(&self) -> u32 {
        Arc::strong_count(&self.0) as u32 - 1
    }

    fn charge(&self, uid: u32, limit: u32, what: &str) -> Result<Charge, Refusal> {
        if self.count() < limit {
            return Ok(Charge(self.0.clone()));
        }
        Err(Reason::Quota.because(format_args!(
            "user {uid} holds {limit} {what} on this node, which is the limit: the operator can raise quota.{what}"
        )))
    }
}

struct Account {
    connections: Meter,
    queues: Meter,
    modules: Meter,
    arrivals: Bucket,
    turns: Arc<Semaphore>,
}

pub struct Accounts {
    quota: Quota,
    by_user: Mutex<HashMap<u32, Account>>,
}

impl Accounts {
    pub fn new(quota: Quota) -> Self {
        Self { quota, by_user: Mutex::default() }
    }

    fn with<R>(&self, uid: u32, work: impl FnOnce(&mut Account) -> R) -> R {
        let (mut by_user, now) = (lock(&self.by_user), Instant::now());
        if !by_user.contains_key(&uid) {
            by_user.retain(|_, it| {
                it.connections.count() + it.queues.count() + it.modules.count() > 0
                    || it.arrivals.full_at > now
            });
        }
        let rate = (self.quota.connections.saturating_mul(2).max(256), CONNECTIONS_PER_SECOND);
        work(by_user.entry(uid).or_insert_with(|| Account {
            connections: Meter::default(),
            queues: Meter::default(),
            modules: Meter::default(),
            arrivals: Bucket::new(rate, now),
            turns: Semaphore::new(TURNS).into(),
        }))
    }

    pub fn charge_connection(&self, uid: u32) -> Result<Charge, Refusal> {
        self.with(uid, |account| {
            if !account.arrivals.take(Instant::now()) {
                return Err(Reason::Flood.because(format_args!(
                    "user {uid} connects more than {CONNECTIONS_PER_SECOND} times a second"
                )));
            }
            account.connections.charge(uid, self.quota.connections, "connections")
        })
    }

    pub fn charge_queue(&self, uid: u32) -> Result<Charge, Refusal> {
        self.with(uid, |account| account.queues.charge(uid, self.quota.queues, "queues"))
    }

    pub fn charge_module(&self, uid: u32) -> Result<Charge, Refusal> {
        self.with(uid, |account| account.modules.charge(uid, self.quota.modules, "modules"))
    }

    pub async fn await_turn(&self, uid: u32) -> OwnedSemaphorePermit {
        let turns = self.with(uid, |account| account.turns.clone());
        turns.acquire_owned().await.expect("it is never closed")
    }

    pub fn queues_lent(&self) -> u32 {
        lock(&self.by_user).values().map(|account| account.queues.count()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_gives_its_burst_and_then_its_rate() {
        let start = Instant::now();
        let mut bucket = Bucket::new((5, 10), start);
        let mut tokens_at =
            |ms| (0..100).filter(|_| bucket.take(start + Duration::from_millis(ms))).count();
        assert_eq!([0, 99, 300, 60_000].map(&mut tokens_at), [5, 0, 3, 5]);
    }

    #[test]
    fn users_have_their_own_quotas_and_get_back_what_they_drop() {
        let accounts = Accounts::new(Quota { connections: 1, queues: 0, modules: 0 });
        let first = accounts.charge_connection(1).unwrap();
        assert!(accounts.charge_connection(2).is_ok() && accounts.charge_queue(1).is_err());
        assert_eq!(accounts.charge_connection(1).err().unwrap().reason, Reason::Quota);
        drop(first);
        assert!(accounts.charge_connection(1).is_ok());
    }
}
