//! The ranks that a node serves, and asking them how they do.

use super::lock;
use slab::Slab;
use std::sync::Mutex;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use unisono_uapi::status::{RankStatus, Report};

/// How long a rank has to answer. Its keeper does so within two ticks, unless it is stopped.
const REPORT_PATIENCE: Duration = Duration::from_secs(1);

/// Where a rank's next report is wanted.
pub type Inquiry = oneshot::Sender<Report>;

#[derive(Default)]
pub struct Census(Mutex<Slab<(RankStatus, mpsc::UnboundedSender<Inquiry>)>>);

/// A rank's entry, which lasts until this is dropped.
pub struct Entry<'a> {
    census: &'a Census,
    key: usize,
    pub inquiries: mpsc::UnboundedReceiver<Inquiry>,
}

impl Census {
    pub fn enter(&self, rank: RankStatus) -> Entry<'_> {
        let (inquire, inquiries) = mpsc::unbounded_channel();
        Entry { census: self, key: lock(&self.0).insert((rank, inquire)), inquiries }
    }

    /// The ranks of `viewer`, or of all users, each with a fresh report.
    pub async fn take(&self, viewer: Option<u32>) -> Vec<RankStatus> {
        let mut asked = Vec::new();
        for (_, (rank, inquire)) in lock(&self.0).iter() {
            let (inquiry, report) = oneshot::channel();
            if viewer.is_none_or(|uid| uid == rank.uid) && inquire.send(inquiry).is_ok() {
                asked.push((rank.clone(), report));
            }
        }
        let deadline = Instant::now() + REPORT_PATIENCE;
        let mut ranks = Vec::new();
        for (rank, report) in asked {
            match timeout_at(deadline, report).await {
                Ok(Ok(report)) => ranks.push(RankStatus { report: Some(report), ..rank }),
                Ok(Err(_has_left)) => {}
                Err(_) => ranks.push(rank),
            }
        }
        ranks
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        lock(&self.census.0).remove(self.key);
    }
}
