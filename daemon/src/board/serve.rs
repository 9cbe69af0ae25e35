//! `unisono board serve`: a board, its store and its connections.

use super::config::{BOARD_PORT, KeySource};
use super::net::{self, Channel, MOST_WAITING};
use crate::daemon::cluster::wire::Fault;
use crate::daemon::key::ClusterKey;
use crate::node::log;
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior, interval};
use unisono_board::board::Effects;
use unisono_board::message::*;
use unisono_board::store::Store;
use unisono_board::task::TaskId;
use unisono_board::{BEAT, Board, Time};

const ENTRIES_A_PAGE: usize = 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Options {
    /// The file of its tasks and results, which is made if it is missing
    #[arg(long, value_name = "FILE")]
    store: PathBuf,
    /// Where workers and submitters reach it
    #[arg(long, value_name = "ADDRESS:PORT", default_value_t = (Ipv4Addr::UNSPECIFIED, BOARD_PORT).into())]
    listen: SocketAddr,
    /// How long a task's results are kept after it has ended
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = unisono_board::file::parse_time)]
    keep: Duration,
    #[command(flatten)]
    key: KeySource,
}

enum Input {
    Joined(Address, mpsc::Sender<FromBoard>),
    Message(Address, ToBoard),
    Left(Address),
    Request(Request, oneshot::Sender<Reply>),
}

struct Server {
    board: Board,
    store: Arc<Store>,
    /// The wall clock at the start. From then on time is steady.
    origin: (Time, Instant),
    workers: HashMap<Address, mpsc::Sender<FromBoard>>,
    /// Clients that wait for a task to end.
    waiters: Vec<(TaskId, oneshot::Sender<Reply>)>,
    /// All of these wait for the next commit.
    effects: Effects,
    replies: Vec<(oneshot::Sender<Reply>, Reply)>,
}

/// Serves until it is told to stop.
pub async fn run(Options { store: path, listen, keep, key }: Options) -> Result<()> {
    let key = key.key()?;
    let (mut terminated, mut interrupted) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    crate::daemon::allow_most_files()?;
    let in_store = || path.display().to_string();
    let store = Store::open(&path, new_board()?).with_context(in_store)?;
    let listener = TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("listening on {listen}"))?;
    let address = listener.local_addr()?;
    let serving = start(store, listener, key, keep).with_context(in_store)?;
    log(format_args!("ready: a board on {address}, kept in {}", path.display()));
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    tokio::select! {
        failed = serving => failed.with_context(in_store),
        _ = terminated.recv() => Ok(()),
        _ = interrupted.recv() => Ok(()),
    }
}

pub fn new_board() -> std::io::Result<BoardId> {
    Ok(BoardId(u64::from_le_bytes(unisono_drivers::random()?)))
}

/// Restores the board in `store`. The future serves it, and ends only if the store fails.
pub fn start(
    store: Store,
    listener: TcpListener,
    key: ClusterKey,
    keep: Duration,
) -> Result<impl Future<Output = Result<()>>> {
    let id = store.board();
    let server = Server {
        board: Board::restore(id, store.load()?)?,
        store: Arc::new(store),
        origin: (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()),
        workers: HashMap::new(),
        waiters: Vec::new(),
        effects: Effects::default(),
        replies: Vec::new(),
    };
    let (inputs, inbox) = mpsc::channel(MOST_WAITING);
    tokio::spawn(net::accept_from(listener, key, move |hello, channel| {
        let inputs = inputs.clone();
        async move {
            match hello {
                Hello::Worker(address) => serve_worker(id, address, channel, inputs).await,
                Hello::Client => serve_client(channel, inputs).await,
            }
        }
    }));
    Ok(server.run(inbox, keep))
}

async fn serve_worker(
    board: BoardId,
    worker: Address,
    (mut opener, mut sealer): Channel,
    inputs: mpsc::Sender<Input>,
) -> Result<(), Fault> {
    sealer.send(&board).await?;
    // A worker that finds that it has this board already, under another name, says nothing.
    let mut message = opener.next().await?;
    let (sender, mut outbox) = mpsc::channel(MOST_WAITING);
    let reading = async {
        let _ = inputs.send(Input::Joined(worker, sender)).await;
        while inputs.send(Input::Message(worker, message)).await.is_ok() {
            message = opener.next().await?;
        }
        Ok(())
    };
    let ended = tokio::select! {
        ended = reading => ended,
        ended = net::send_all(&mut sealer, &mut outbox) => ended,
    };
    drop(outbox);
    let _ = inputs.send(Input::Left(worker)).await;
    ended
}

async fn serve_client(
    (mut opener, mut sealer): Channel,
    inputs: mpsc::Sender<Input>,
) -> Result<(), Fault> {
    let mut request = opener.next().await?;
    loop {
        let (asker, reply) = oneshot::channel();
        let _ = inputs.send(Input::Request(request, asker)).await;
        let answering = async { Ok(sealer.send(&reply.await.or(Err(Fault::Broken))?).await?) };
        // Reading meanwhile shows when a client has given up waiting.
        ((), request) = tokio::try_join!(answering, opener.next())?;
    }
}

impl Server {
    fn now(&self) -> Time {
        self.origin.0 + self.origin.1.elapsed()
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Input>, keep: Duration) -> Result<()> {
        let (mut beats, mut sweeps) = (interval(BEAT), interval(SWEEP_INTERVAL));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut inputs = Vec::new();
        loop {
            tokio::select! {
                _ = inbox.recv_many(&mut inputs, MOST_WAITING) => {
                    inputs.drain(..).for_each(|input| self.handle(input));
                }
                _ = beats.tick() => self.board.beat(&mut self.effects),
                _ = sweeps.tick() => {
                    self.board.forget_before(self.now().saturating_sub(keep), &mut self.effects);
                }
            }
            self.commit().await?;
        }
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Joined(worker, sender) => _ = self.workers.insert(worker, sender),
            Input::Message(worker, message) => {
                self.board.handle(self.now(), worker, message, &mut self.effects)
            }
            Input::Left(worker) => {
                // It may be back already, on another connection.
                if self.workers.get(&worker).is_none_or(mpsc::Sender::is_closed) {
                    self.workers.remove(&worker);
                    self.board.on_hang_up(worker);
                }
            }
            Input::Request(request, asker) => self.answer(request, asker),
        }
    }

    fn answer(&mut self, request: Request, asker: oneshot::Sender<Reply>) {
        let now = self.now();
        let reply = match request {
            Request::Submit(id, task) => (self.board.submit(now, id, task, &mut self.effects))
                .map_or_else(|flaw| Reply::Refused(flaw.cause), Reply::Accepted),
            Request::List(first) => {
                Reply::Entries(self.board.entries(first).take(ENTRIES_A_PAGE).cloned().collect())
            }
            Request::Find(id) => self.entry(id),
            Request::Await(id) => return self.waiters.push((id, asker)),
            Request::Cancel(id) => {
                self.board.cancel(now, id, &mut self.effects);
                self.entry(id)
            }
            Request::Results(id, first) => {
                let store = self.store.clone();
                let refusal = |error| Reply::Refused(format!("its store fails: {error}"));
                let read = move || store.results(id, first).map_or_else(refusal, Reply::Results);
                return drop(spawn_blocking(move || drop(asker.send(read()))));
            }
        };
        self.replies.push((asker, reply));
    }

    fn entry(&self, id: TaskId) -> Reply {
        Reply::Entries(self.board.entry(id).into_iter().cloned().collect())
    }

    /// Nobody hears of a change before it is durable. What arrives meanwhile shares the next commit.
    async fn commit(&mut self) -> Result<()> {
        let Effects { changes, messages } = std::mem::take(&mut self.effects);
        if !changes.is_empty() {
            let store = self.store.clone();
            spawn_blocking(move || store.commit(&changes)).await??;
        }
        for (worker, message) in messages {
            // No message may go missing in silence, so a worker that lags must connect afresh.
            if self.workers.get(&worker).is_some_and(|it| it.try_send(message).is_err()) {
                self.workers.remove(&worker);
            }
        }
        for (id, asker) in std::mem::take(&mut self.waiters) {
            if self.board.entry(id).is_none_or(|entry| entry.ended.is_some()) {
                self.replies.push((asker, self.entry(id)));
            } else if !asker.is_closed() {
                self.waiters.push((id, asker));
            }
        }
        self.replies.drain(..).for_each(|(asker, reply)| drop(asker.send(reply)));
        Ok(())
    }
}
