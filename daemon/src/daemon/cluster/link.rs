//! The connection that this daemon dials to another, and keeps dialling.

use super::passage::{MOST_HOPS, is_silence};
use super::wire::{self, Fault};
use super::{Cluster, HANDSHAKE_PATIENCE};
use crate::node::{Reason, lock, log};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use unisono_uapi::cluster::{Answer, Question, ToNode};

/// Well within the time that a restarted daemon takes to settle.
const REDIAL_PAUSE: Duration = Duration::from_millis(300);
/// Errands that may wait for one node. More are dropped, as a network would drop them.
const MOST_ERRANDS: usize = 1024;

pub enum Errand {
    Swim(Vec<u8>),
    Ask(Question, oneshot::Sender<Answer>),
}

pub struct Link {
    errands: mpsc::Sender<Errand>,
    is_host_silent: Arc<AtomicBool>,
    task: AbortHandle,
}

impl Link {
    pub fn open(cluster: Arc<Cluster>, address: SocketAddr) -> Self {
        let (errands, inbox) = mpsc::channel(MOST_ERRANDS);
        let is_host_silent = Arc::<AtomicBool>::default();
        let dialler = Dialler { cluster, address, inbox, is_host_silent: is_host_silent.clone() };
        Self { errands, is_host_silent, task: tokio::spawn(dialler.run()).abort_handle() }
    }

    pub fn send(&self, errand: Errand) {
        let _ = self.errands.try_send(errand);
    }

    /// Whether not even the kernel answered the last call. It does for a daemon that has died.
    pub fn is_host_silent(&self) -> bool {
        self.is_host_silent.load(Relaxed)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Dialler {
    cluster: Arc<Cluster>,
    address: SocketAddr,
    inbox: mpsc::Receiver<Errand>,
    is_host_silent: Arc<AtomicBool>,
}

impl Dialler {
    async fn run(mut self) {
        let mut logged = None;
        loop {
            let Err(fault) = self.call().await;
            if let Fault::Refused(refusal) = fault
                && logged.replace(refusal.reason) != Some(refusal.reason)
            {
                log(format_args!(
                    "cannot talk to the daemon at {}: {}",
                    self.address, refusal.text
                ));
            }
            // Those who ask meanwhile learn at once that no answer will come.
            let discard = async { while self.inbox.recv().await.is_some() {} };
            let _ = tokio::join!(sleep(REDIAL_PAUSE), timeout(REDIAL_PAUSE, discard));
        }
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let stream = self.cluster.connect(self.address, MOST_HOPS).await;
        self.is_host_silent.store(stream.as_ref().is_err_and(is_silence), Relaxed);
        stream
    }

    async fn call(&mut self) -> Result<Infallible, Fault> {
        let handshake = wire::secure(self.connect().await?, &self.cluster.key, true);
        let too_slow = |_| Fault::Refused(Reason::Slow.because("it does not answer"));
        let (mut opener, mut sealer) =
            timeout(HANDSHAKE_PATIENCE, handshake).await.map_err(too_slow)??;
        let open = Mutex::new(HashMap::<u64, oneshot::Sender<Answer>>::new());
        let reading = async {
            loop {
                let (number, answer) = opener.next().await?;
                lock(&open).remove(&number).map(|asker| asker.send(answer).is_ok());
            }
        };
        let writing = async {
            let hello = ToNode::Hello(lock(&self.cluster.members).identity().clone());
            sealer.send(&hello).await?;
            let (mut registry, settled_at) =
                (self.cluster.registry.subscribe(), self.cluster.settled_at);
            let library = registry.borrow().library.clone();
            let (mut published, mut number, mut names) = (None, 0, library.feed());
            loop {
                let errand = tokio::select! {
                    errand = self.inbox.recv() => errand,
                    _ = registry.changed() => None,
                    () = names.changed(), if published.is_some() => None,
                    () = sleep_until(settled_at), if published.is_none() => None,
                };
                // Until it has settled, the others know this node's seats better than it does. After
                // that the seats go first, so that whoever is asked about a claim has heard of it.
                let version =
                    Some(registry.borrow().own().0).filter(|_| Instant::now() >= settled_at);
                if published.is_none() && version.is_some() {
                    names = library.feed();
                }
                if std::mem::replace(&mut published, version) != version {
                    let seats = ToNode::Seats(registry.borrow().own().1.clone());
                    sealer.send(&seats).await?;
                }
                for news in published.map(|_| names.take()).unwrap_or_default() {
                    sealer.send(&ToNode::Names(news)).await?;
                }
                match errand {
                    Some(Errand::Swim(packet)) => sealer.send(&ToNode::Swim(packet)).await?,
                    Some(Errand::Ask(question, asker)) => {
                        number += 1;
                        lock(&open).retain(|_, asker| !asker.is_closed());
                        lock(&open).insert(number, asker);
                        sealer.send(&ToNode::Ask(number, question)).await?;
                    }
                    None => {}
                }
            }
        };
        tokio::select! { fault = reading => fault, fault = writing => fault }
    }
}
