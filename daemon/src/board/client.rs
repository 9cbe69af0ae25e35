//! Asking boards, any of which may be down or restarting.

use super::config::KeySource;
use super::net::{self, Channel, REDIAL_PAUSE};
use super::show::say;
use crate::daemon::config::Seed;
use crate::daemon::key::ClusterKey;
use anyhow::{Context, Result, anyhow, bail};
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use unisono_board::message::{Hello, Reply, Request};
use unisono_board::record::Entry;
use unisono_board::task::{Task, TaskId};

/// How long a board has to answer, or to come back once a connection to it has broken.
const PATIENCE: Duration = Duration::from_secs(60);
const ID_BITS: u32 = 48;

#[derive(clap::Args)]
pub struct Access {
    /// A board; give several with commas [default: $UNISONO_BOARDS, or those of the daemon's file]
    #[arg(long = "board", value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = parse_board)]
    boards: Vec<Seed>,
    #[command(flatten)]
    source: KeySource,
}

fn parse_board(text: &str) -> Result<Seed, String> {
    Seed::try_from(text.trim().to_owned()).map_err(|rule| rule.replacen("a seed", "a board", 1))
}

pub fn parse_id(text: &str) -> Result<TaskId, &'static str> {
    let id = u64::from_str_radix(text, 16).map(TaskId);
    id.or(Err("a task's number is 12 hexadecimal digits, as `unisono board list` shows"))
}

pub struct Client {
    pub boards: Vec<Seed>,
    pub key: ClusterKey,
}

/// A connection to one board, which is made again if it breaks.
pub struct Session {
    board: Seed,
    key: ClusterKey,
    channel: Channel,
}

fn about(board: &Seed) -> String {
    format!("the board {}", String::from(board.clone()))
}

fn joined(errors: &[anyhow::Error]) -> String {
    errors.iter().map(|error| format!("{error:#}")).collect::<Vec<_>>().join("; ")
}

impl Client {
    pub fn new(Access { mut boards, source }: Access) -> Result<Self> {
        if boards.is_empty() {
            boards = match std::env::var("UNISONO_BOARDS").ok().filter(|it| !it.is_empty()) {
                Some(list) => (list.split(',').map(parse_board).collect::<Result<_, _>>())
                    .map_err(|rule| anyhow!("UNISONO_BOARDS: {rule}"))?,
                None => source.boards()?,
            };
        }
        Ok(Self { boards, key: source.key()? })
    }

    /// Calls all boards at once.
    pub fn sessions(&self) -> JoinSet<Result<Session>> {
        self.boards.iter().map(|board| Session::open(board.clone(), self.key.clone())).collect()
    }

    /// Gives a task to any board that is up. Returns its number, and the board's warnings.
    pub async fn submit(mut self, task: Task) -> Result<(Session, TaskId, Vec<String>)> {
        let id = TaskId(u64::from_le_bytes(unisono_drivers::random()?) >> (64 - ID_BITS));
        fastrand::shuffle(&mut self.boards);
        let mut errors = Vec::new();
        for board in self.boards {
            let mut session = match Session::open(board, self.key.clone()).await {
                Ok(session) => session,
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            };
            // From here on no other board is tried, or the task might run twice.
            return match session.exchange(&Request::Submit(id, task)).await {
                Ok(Reply::Accepted(warnings)) => Ok((session, id, warnings)),
                Ok(other) => Err(session.unwanted(other)),
                Err(error) => Err(error.context(format!("task {id} may or may not be accepted"))),
            };
        }
        bail!("{}", joined(&errors))
    }

    /// The board that has a task.
    pub async fn find(&self, id: TaskId) -> Result<Session> {
        let (mut sessions, mut errors) = (self.sessions(), Vec::new());
        while let Some(session) = sessions.join_next().await {
            let search = async {
                let mut session = session??;
                Ok((session.entries(Request::Find(id)).await?.is_empty(), session))
            };
            match search.await {
                Ok((false, session)) => return Ok(session),
                Ok((true, _)) => {}
                Err(error) => errors.push(error),
            }
        }
        match errors.is_empty() {
            true => bail!("no board has a task {id}"),
            false => bail!("no board that answers has a task {id}: {}", joined(&errors)),
        }
    }
}

impl Session {
    async fn open(board: Seed, key: ClusterKey) -> Result<Self> {
        let channel = net::dial(net::place_of(&board), &key, Hello::Client).await;
        Ok(Self { channel: channel.with_context(|| about(&board))?, board, key })
    }

    pub fn board(&self) -> String {
        self.board.clone().into()
    }

    /// Every request does no harm when it is made twice.
    pub async fn exchange(&mut self, request: &Request) -> Result<Reply> {
        let is_wait = matches!(request, Request::Await(_));
        let patience = if is_wait { Duration::MAX } else { PATIENCE };
        let start = Instant::now();
        loop {
            let (opener, sealer) = &mut self.channel;
            let asking = async { sealer.send(request).await.map(|()| opener.next())?.await };
            let mut error = match timeout(patience, asking).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(fault)) => net::explain(fault).context(about(&self.board)),
                Err(_) => bail!("{} does not answer", about(&self.board)),
            };
            say(format_args!("{error:#}; waiting for it to come back"));
            *self = loop {
                if start.elapsed() > patience {
                    return Err(error);
                }
                sleep(REDIAL_PAUSE).await;
                match Self::open(self.board.clone(), self.key.clone()).await {
                    Ok(session) => break session,
                    Err(newer) => error = newer,
                }
            };
        }
    }

    pub fn unwanted(&self, reply: Reply) -> anyhow::Error {
        match reply {
            Reply::Refused(why) => anyhow!("{} refuses: {why}", about(&self.board)),
            _ => anyhow!("{} answers out of turn", about(&self.board)),
        }
    }

    pub async fn entries(&mut self, request: Request) -> Result<Vec<Entry>> {
        match self.exchange(&request).await? {
            Reply::Entries(entries) => Ok(entries),
            other => Err(self.unwanted(other)),
        }
    }

    pub async fn entry(&mut self, request: Request) -> Result<Entry> {
        let entry = self.entries(request).await?.pop();
        entry.with_context(|| format!("{} no longer has the task", about(&self.board)))
    }
}
