//! A worker on the wire: its connections, its clock and its processes.

use super::config::WorkerConfig;
use super::net::{self, Channel, MOST_WAITING, REDIAL_PAUSE};
use super::process::Runner;
use crate::daemon::cluster::wire::Fault;
use crate::daemon::config::Seed;
use crate::daemon::key::ClusterKey;
use crate::node::{Refusal, lock, log};
use anyhow::{Context, Result};
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use unisono_board::Worker;
use unisono_board::message::{Address, BoardId, Hello, ToBoard, ToPeer};
use unisono_board::task::TaskId;
use unisono_board::worker::{Action, Event, RunId};

/// A connection to another worker is closed after this long without a message.
const PEER_IDLE: Duration = Duration::from_secs(60);

/// What the tasks of a worker share.
struct Site {
    address: Address,
    key: ClusterKey,
    events: mpsc::Sender<Event>,
    boards: Mutex<HashMap<BoardId, mpsc::Sender<ToBoard>>>,
    /// Workers that the log has named as out of reach.
    unreachable: Mutex<HashSet<Address>>,
}

struct Driver {
    site: Arc<Site>,
    runner: Arc<Runner>,
    peers: HashMap<Address, mpsc::Sender<(TaskId, ToPeer)>>,
    /// Dropping one kills its process.
    runs: HashMap<RunId, oneshot::Sender<()>>,
}

/// Starts a daemon's worker. It has its own thread, so that a busy one holds up no rank.
pub fn enlist(
    config: WorkerConfig,
    ip: IpAddr,
    key: &ClusterKey,
    (name, socket): (&str, &Path),
) -> Result<impl Future<Output = anyhow::Error> + use<>> {
    let WorkerConfig { boards, user, slots, directory, port } = config;
    let address = SocketAddr::new(ip, port.get());
    let listener = std::net::TcpListener::bind(address);
    let listener = listener.with_context(|| format!("listening for workers on {address}"))?;
    listener.set_nonblocking(true)?;
    let (user_name, key) = (user.name.clone(), key.for_boards());
    let runner = Runner::for_daemon(name, user, directory, socket)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (ending, ended) = oneshot::channel();
    std::thread::Builder::new().name("worker".into()).spawn(move || {
        let work =
            async { run(TcpListener::from_std(listener)?, key, boards, slots.0, runner).await };
        ending.send(runtime.block_on(work))
    })?;
    log(format_args!("a worker on {address} has {} slots, and runs work as {user_name}", slots.0));
    Ok(async {
        ended.await.ok().and_then(Result::err).unwrap_or(anyhow::anyhow!("the worker has failed"))
    })
}

/// Works for `boards`, for ever.
pub async fn run(
    listener: TcpListener,
    key: ClusterKey,
    boards: Vec<Seed>,
    slots: u32,
    runner: Runner,
) -> Result<()> {
    let (address, origin) = (listener.local_addr()?, Instant::now());
    let (events, mut inbox) = mpsc::channel(MOST_WAITING);
    let (connected, unreachable) = Default::default();
    let site = Arc::new(Site { address, key: key.clone(), events, boards: connected, unreachable });
    let callee = site.clone();
    tokio::spawn(net::accept_from(listener, key, move |hello, channel| {
        callee.clone().hear_peer(hello, channel)
    }));
    boards.into_iter().for_each(|board| drop(tokio::spawn(site.clone().follow_board(board))));
    let mut worker = Worker::new(address, slots);
    let mut driver =
        Driver { site, runner: runner.into(), peers: HashMap::new(), runs: HashMap::new() };
    loop {
        let alarm = worker.alarm();
        let event = tokio::select! {
            Some(event) = inbox.recv() => event,
            () = sleep_until(origin + alarm.unwrap_or_default()), if alarm.is_some() => Event::Alarm,
        };
        if let Event::Ended(run, _) = &event {
            driver.runs.remove(run);
        }
        worker.handle(origin.elapsed(), event).into_iter().for_each(|it| driver.perform(it));
    }
}

impl Driver {
    fn perform(&mut self, action: Action) {
        match action {
            Action::ToBoard(board, message) => {
                // No message may go missing in silence, so a board that lags is called afresh.
                let mut boards = lock(&self.site.boards);
                if boards.get(&board).is_some_and(|it| it.try_send(message).is_err()) {
                    boards.remove(&board);
                }
            }
            Action::ToPeer(peer, task, message) => {
                if self.peers.get(&peer).is_none_or(mpsc::Sender::is_closed) {
                    self.peers.retain(|_, sender| !sender.is_closed());
                    let (sender, outbox) = mpsc::channel(MOST_WAITING);
                    tokio::spawn(self.site.clone().call_peer(peer, outbox));
                    self.peers.insert(peer, sender);
                }
                let _ = self.peers[&peer].try_send((task, message));
            }
            Action::Start(id, run) => {
                let (wanted, is_unwanted) = oneshot::channel();
                self.runs.insert(id, wanted);
                let (runner, events) = (self.runner.clone(), self.site.events.clone());
                tokio::spawn(async move {
                    let outcome = runner.execute(*run, is_unwanted).await;
                    let _ = events.send(Event::Ended(id, outcome.into())).await;
                });
            }
            Action::Stop(id) => _ = self.runs.remove(&id),
        }
    }
}

impl Site {
    async fn note(&self, event: Event) {
        let _ = self.events.send(event).await;
    }

    async fn hear_peer(self: Arc<Self>, hello: Hello, mut channel: Channel) -> Result<(), Fault> {
        let Hello::Worker(peer) = hello else { return Err(Fault::Refused(Refusal::out_of_turn())) };
        loop {
            let (task, message) = channel.0.next().await?;
            self.note(Event::FromPeer(peer, task, message)).await;
        }
    }

    async fn call_peer(
        self: Arc<Self>,
        peer: Address,
        mut outbox: mpsc::Receiver<(TaskId, ToPeer)>,
    ) {
        let (mut opener, mut sealer) =
            match net::dial(peer, &self.key, Hello::Worker(self.address)).await {
                Ok(channel) => channel,
                Err(error) => {
                    if lock(&self.unreachable).insert(peer) {
                        log(format_args!("cannot reach the worker at {peer}: {error:#}"));
                    }
                    return sleep(REDIAL_PAUSE).await;
                }
            };
        lock(&self.unreachable).remove(&peer);
        let writing = async {
            while let Ok(Some(message)) = timeout(PEER_IDLE, outbox.recv()).await
                && sealer.send(&message).await.is_ok()
            {}
        };
        // The other side sends nothing, so this ends when it has gone.
        tokio::select! { () = writing => {}, _ = opener.next::<()>() => {} }
    }

    async fn follow_board(self: Arc<Self>, board: Seed) {
        let (name, mut logged) = (String::from(board.clone()), None);
        loop {
            let trouble = self.call_board(&board).await.err().map(|error| format!("{error:#}"));
            if let Some(trouble) = trouble.as_ref().filter(|_| trouble != logged) {
                log(format_args!("cannot read the board {name}: {trouble}"));
            }
            logged = trouble;
            sleep(REDIAL_PAUSE).await;
        }
    }

    /// Reads a board for as long as a connection lasts. It is an error if none can be made.
    async fn call_board(&self, place: &Seed) -> Result<()> {
        let hello = Hello::Worker(self.address);
        let (mut opener, mut sealer) = net::dial(net::place_of(place), &self.key, hello).await?;
        let board = timeout(crate::daemon::cluster::HANDSHAKE_PATIENCE, opener.next()).await;
        let board =
            board.ok().context("it does not answer as a board does")?.map_err(net::explain)?;
        let (sender, mut outbox) = mpsc::channel(MOST_WAITING);
        match lock(&self.boards).entry(board) {
            std::collections::hash_map::Entry::Vacant(entry) => _ = entry.insert(sender),
            _ => anyhow::bail!("it is listed twice, or its store is a copy of another's"),
        }
        self.note(Event::Reached(board)).await;
        let reading = async {
            while let Ok(message) = opener.next().await {
                self.note(Event::FromBoard(board, message)).await;
            }
        };
        tokio::select! { () = reading => {}, _ = net::send_all(&mut sealer, &mut outbox) => {} }
        self.note(Event::Lost(board)).await;
        lock(&self.boards).remove(&board);
        Ok(())
    }
}
