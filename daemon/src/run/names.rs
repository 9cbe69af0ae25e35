//! The job's names, which the launcher keeps for the agents of all its hosts.

use super::host::Host;
use std::time::Duration;
use unisono::names::Table;
use unisono_drivers::now;
use unisono_uapi::Rank;
use unisono_uapi::launch::ToAgent;
use unisono_uapi::names::ToService;

#[derive(Default)]
pub struct Names(Table);

impl Names {
    pub fn hear(&mut self, rank: Rank, message: ToService, hosts: &[Host]) {
        self.0.hear(rank, message, now());
        self.deliver(hosts);
    }

    /// To be called before anybody is told that `rank` has left.
    pub fn forget(&mut self, rank: Rank, hosts: &[Host]) {
        self.0.forget(rank, now());
        self.deliver(hosts);
    }

    /// Resolves when a watcher is late, and [`tick`](Self::tick) due.
    pub async fn due(&self) {
        let Some(deadline) = self.0.deadline() else { return std::future::pending().await };
        tokio::time::sleep(Duration::from_nanos(deadline.saturating_sub(now()))).await;
    }

    pub fn tick(&mut self, hosts: &[Host]) {
        self.0.tick(now());
        self.deliver(hosts);
    }

    fn deliver(&mut self, hosts: &[Host]) {
        for (rank, news) in self.0.take_mail() {
            if let Some(host) = hosts.iter().find(|host| host.has(rank)) {
                host.agent.send(&ToAgent::Names(rank, news));
            }
        }
    }
}
