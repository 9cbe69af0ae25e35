//! The [`Books`] as the daemon's tasks share them, and their side of the talk between daemons.

use super::books::Books;
use crate::node::lock;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::{broadcast, watch};
use unisono_drivers::now;
use unisono_uapi::cluster::{Answer, JobName, NameNews, NameQuestion, Rival};
use unisono_uapi::names::Name;

/// A daemon that is further behind is sent a summary instead.
const NEWS_KEPT: usize = 4096;

pub struct Library {
    books: Mutex<Books>,
    /// Wakes those who wait for something in the books.
    changes: watch::Sender<()>,
    news: broadcast::Sender<NameNews>,
}

impl Default for Library {
    fn default() -> Self {
        let (books, changes) = Default::default();
        Self { books, changes, news: broadcast::Sender::new(NEWS_KEPT) }
    }
}

impl Library {
    /// For what concerns no other task.
    pub fn consult<R>(&self, work: impl FnOnce(&mut Books) -> R) -> R {
        work(&mut lock(&self.books))
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut Books) -> R) -> R {
        let result = self.consult(change);
        self.changes.send_replace(());
        result
    }

    /// Waits until `find` finds something. Cancelling it loses nothing.
    pub async fn wait_for<R>(&self, mut find: impl FnMut(&mut Books) -> Option<R>) -> R {
        let mut changes = self.changes.subscribe();
        loop {
            if let Some(found) = self.consult(&mut find) {
                return found;
            }
            changes.changed().await.expect("`self` holds the sender");
        }
    }

    /// Tells the other daemons. To be called within the change that it tells of.
    pub fn publish(&self, news: NameNews) {
        // There may be none.
        let _ = self.news.send(news);
    }

    pub fn learn(&self, node: SocketAddr, news: NameNews) {
        self.change(|books| books.learn(node, news, now()));
    }

    /// Waits until this node's watchers of `set` have all its changes so far, or have lapsed.
    pub async fn spread(&self, job: &JobName, set: &Name) {
        let version = self.consult(|books| books.of(job).map_or(0, |book| book.table.version()));
        let has_spread = |books: &mut Books| {
            books.of(job).is_none_or(|book| book.table.has_spread(set, version)).then_some(())
        };
        let patience = Duration::from_nanos(unisono::names::WATCHER_PATIENCE);
        if tokio::time::timeout(patience, self.wait_for(has_spread)).await.is_err() {
            self.change(|books| books.tick(now()));
        }
    }

    pub async fn answer(&self, job: &JobName, question: NameQuestion) -> Answer {
        Answer::Rival(match question {
            NameQuestion::Holder(name) => {
                self.consult(|books| books.of(job)?.table.holder(&name).map(Rival::Holds))
            }
            NameQuestion::Rival(name, holder) => {
                self.consult(|books| books.of(job)?.rival(&name, holder))
            }
            NameQuestion::Spread(set) => {
                self.spread(job, &set).await;
                None
            }
        })
    }

    /// What one other daemon is to be told from now on, starting with a summary.
    pub fn feed(&self) -> Feed<'_> {
        let start = |books: &mut Books| (self.news.subscribe(), books.summary());
        let (news, due) = self.consult(start);
        Feed { library: self, news, due }
    }
}

pub struct Feed<'a> {
    library: &'a Library,
    news: broadcast::Receiver<NameNews>,
    due: Vec<NameNews>,
}

impl Feed<'_> {
    /// Waits until there is something to [take](Self::take). Cancelling it loses nothing.
    pub async fn changed(&mut self) {
        match self.news.recv().await {
            Ok(news) => self.due.push(news),
            Err(RecvError::Lagged(_) | RecvError::Closed) => *self = self.library.feed(),
        }
    }

    pub fn take(&mut self) -> Vec<NameNews> {
        loop {
            match self.news.try_recv() {
                Ok(news) => self.due.push(news),
                Err(TryRecvError::Lagged(_)) => *self = self.library.feed(),
                Err(_) => return std::mem::take(&mut self.due),
            }
        }
    }
}
