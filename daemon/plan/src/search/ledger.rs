//! How each failure would change the load on each resource, for plans that must survive one.

use foldhash::HashMap;
use unisono_routes::Rate;

use super::gauges::Resource;

/// A node's number, or a link's number plus the count of nodes.
pub type Failure = u32;

#[derive(Clone, Default)]
struct Account {
    changes: HashMap<Failure, i64>,
    /// The largest change, or 0.
    reserve: i64,
}

#[derive(Clone, Default)]
pub struct Ledger(Vec<Account>);

impl Ledger {
    pub fn grow_to(&mut self, resources: usize) {
        self.0.resize_with(resources.max(self.0.len()), Account::default);
    }

    /// What the worst failure adds to the load on `resource`.
    #[inline]
    pub fn reserve(&self, resource: Resource) -> Rate {
        self.0[resource].reserve as Rate
    }

    /// What that would grow by, were `rate` to move there upon any of `failures`.
    #[inline]
    pub fn growth(&self, resource: Resource, failures: &[Failure], rate: Rate) -> i64 {
        let Account { changes, reserve } = &self.0[resource];
        let change = |failure| changes.get(failure).copied().unwrap_or(0);
        (failures.iter().map(change).max().unwrap_or(0) + rate as i64 - reserve).max(0)
    }

    /// Whether one of `failures` is the worst for `resource`.
    pub fn is_worst(&self, resource: Resource, failures: &[Failure]) -> bool {
        self.growth(resource, failures, 1) > 0
    }

    /// Notes that each of `failures` changes the load on `resource`. Returns the work done.
    pub fn post(&mut self, resource: Resource, failures: &[Failure], change: i64) -> usize {
        let Account { changes, reserve } = &mut self.0[resource];
        let mut has_lost_the_worst = false;
        for &failure in failures {
            let entry = changes.entry(failure).or_insert(0);
            has_lost_the_worst |= change < 0 && *entry == *reserve && *reserve > 0;
            *entry += change;
            *reserve = (*reserve).max(*entry);
            if *entry == 0 {
                changes.remove(&failure);
            }
        }
        if !has_lost_the_worst {
            return 3 * failures.len();
        }
        *reserve = changes.values().copied().fold(0, i64::max);
        3 * failures.len() + changes.len() / 6
    }
}
