//! What workers, boards and their clients say to each other.
//!
//! Between a worker and a board, messages arrive in order until the connection breaks, and the
//! worker is told of that. Between workers any message may be lost.

use crate::Time;
use crate::record::{Entry, Outcome};
use crate::task::{Setting, Subtask, Task, TaskId};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::net::SocketAddr;
use std::time::Duration;

/// A message takes no more outcomes or orders once it is this long.
pub(crate) const BATCH_BYTES: usize = 1 << 20;

/// Names a board, whatever its address. It is drawn when its store is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BoardId(pub u64);

/// Where a worker listens, which also names it.
pub type Address = SocketAddr;

/// How much a task attracts workers. The greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Merit {
    /// Its community is too small to meet the deadline.
    pub is_short: bool,
    /// The bits of its price for a second of work, which sort as the number does.
    rate: u64,
    submitted: Reverse<Time>,
}

impl Merit {
    /// The merit of a task that nobody works on.
    pub(crate) fn of(entry: &Entry) -> Self {
        Self {
            is_short: entry.deadline.is_some(),
            rate: (entry.price / entry.work.as_secs_f64()).abs().to_bits(),
            submitted: Reverse(entry.submitted),
        }
    }
}

/// Word that a task lacks hands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// The task.
    pub task: TaskId,
    /// Where the task is kept.
    pub board: BoardId,
    /// Whom to join. If there is nobody, the task is to be claimed.
    pub leader: Option<Address>,
    /// How much it attracts workers.
    pub merit: Merit,
    /// The fewest free slots that are of use to it.
    pub slots: u32,
}

/// A leader's news for its board. It also keeps the leader's claim alive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Post {
    /// The task.
    pub task: TaskId,
    /// The sender's term as its leader.
    pub term: u32,
    /// What is to hang on the board from now on.
    pub notice: Option<Notice>,
    /// How many subtasks are ready.
    pub ready: u32,
    /// How many more readers are to be shown the notice.
    pub hands: u32,
    /// Results, each after those of its dependencies.
    pub outcomes: Vec<(u32, Outcome)>,
}

/// From a worker to a board.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToBoard {
    /// Asks for the best notice that suits a worker with this many slots in all. Answered by
    /// [`FromBoard::Best`].
    Read(u32),
    /// The worker does not follow the notice that it was shown, so others should see it.
    Pass(TaskId),
    /// Asks to lead a task, or else to learn who does.
    Claim(TaskId),
    /// News from a leader.
    Post(Post),
}

/// What a new leader needs to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charter {
    /// The task's line on the board, with the leader's term.
    pub entry: Entry,
    /// The task.
    pub task: Task,
    /// The time until the deadline.
    pub left: Option<Duration>,
    /// The subtasks that have a result, and whether it is a success.
    pub recorded: Vec<(u32, bool)>,
    /// Some idle workers, for the leader to invite if the board goes down.
    pub readers: Vec<Address>,
}

/// From a board to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromBoard {
    /// The answer to a read. If there is no notice, the reader waits for a [`FromBoard::Fresh`].
    Best(Option<Notice>),
    /// A notice for a waiting reader, which then waits no longer.
    Fresh(Notice),
    /// The claim is granted.
    Granted(Box<Charter>),
    /// The task has a leader, which a board that has just restarted may not know yet.
    Taken(TaskId, Option<Address>),
    /// The store holds this many of the task's results.
    Recorded(TaskId, u32),
    /// This term is over, as another worker has claimed the task.
    Deposed(TaskId, u32),
    /// The task has ended.
    Closed(TaskId),
}

/// Subtasks for one member to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    /// Where the task is kept.
    pub board: BoardId,
    /// Where and with what they run.
    pub setting: Setting,
    /// How much of each stream to keep.
    pub output_limit: u32,
    /// Each with its place in the task.
    pub subtasks: Vec<(u32, Subtask)>,
}

/// From one worker to another, about one task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToPeer {
    /// From a leader, to a worker that it knows.
    Invite(Notice),
    /// The invitation is turned down.
    Pass,
    /// Offers a leader this many slots. Answered by [`ToPeer::Orders`] or [`ToPeer::Dismissed`].
    Join(u32),
    /// Work for a worker that joined.
    Orders(Box<Orders>),
    /// There is nothing for it.
    Dismissed,
    /// The order for this subtask came after its slots had gone to another.
    Return(u32),
    /// The subtasks that a member is running. Answered by [`ToPeer::Heard`].
    Pulse(Vec<u32>),
    /// A subtask has ended. Sent again until it is [`ToPeer::Taken`].
    Report(u32, Box<Outcome>),
    /// The leader is alive, and its board has stored this many of the task's results.
    Heard(u32),
    /// The leader has this subtask's result. The member keeps it for a later leader, until the board
    /// has stored this many.
    Taken(u32, u32),
    /// This subtask is no longer wanted.
    Stop(u32),
    /// The sender leads no longer. Its members run on, and ask the board who does.
    Resigned,
}

/// The first message on a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Hello {
    /// A board answers with its [`BoardId`], and [`ToBoard`] follows. To a worker [`ToPeer`] follows,
    /// each with its task.
    Worker(Address),
    /// Requests follow.
    Client,
}

/// From a client to a board. Each has one [`Reply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Adds a task, unless it is there already.
    Submit(TaskId, Task),
    /// Asks for the next lines, from this number on.
    List(TaskId),
    /// Asks for a task's line.
    Find(TaskId),
    /// Asks for a task's line once the task has ended.
    Await(TaskId),
    /// Asks for the next of a task's results, from this subtask on.
    Results(TaskId, u32),
    /// Calls a task off.
    Cancel(TaskId),
}

/// From a board to a client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The task is in the store. The submitter should see these warnings.
    Accepted(Vec<String>),
    /// Why the request was not met.
    Refused(String),
    /// Lines in order of their numbers. None are left if it is empty.
    Entries(Vec<Entry>),
    /// Subtasks' names in order, with their results. None are left if it is empty.
    Results(Vec<(String, Option<Outcome>)>),
}
