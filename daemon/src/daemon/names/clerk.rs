//! Serves one rank's requests about names, in order, with the other daemons where it takes them.

use super::books::Book;
use super::library::Library;
use crate::daemon::cluster::Cluster;
use crate::node::{self, Reason};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, sleep_until};
use unisono_drivers::now;
use unisono_uapi::cluster::{JobName, NameNews, NameQuestion, Rival};
use unisono_uapi::named::Ticket;
use unisono_uapi::names::{Answer, FromService, Holder, Name, Refusal, Request, ToService};

/// With this many of a rank's requests waiting, its further ones stay in its socket.
const MOST_WAITING: usize = 1024;

/// A rank, and what serving it takes.
#[derive(Clone)]
pub struct Case {
    pub library: Arc<Library>,
    pub cluster: Option<Arc<Cluster>>,
    /// Until then, the names that ranks hold from an earlier daemon are still coming in.
    pub settled_at: Instant,
    pub job: JobName,
    pub ticket: Ticket,
}

/// The rank's names go when it is dropped.
pub struct Clerk {
    case: Case,
    queue: mpsc::Sender<ToService>,
    task: AbortHandle,
}

impl Clerk {
    pub fn new(case: Case) -> Self {
        case.library.change(|books| books.seat(&case.job, case.ticket, None, now()).is_some());
        let (queue, mut queued) = mpsc::channel(MOST_WAITING);
        let own = case.clone();
        let task = tokio::spawn(async move {
            while let Some(message) = queued.recv().await {
                own.serve(message).await;
            }
        });
        Self { case, queue, task: task.abort_handle() }
    }

    pub async fn hear(&self, message: ToService) -> Result<(), node::Refusal> {
        if self.case.is_swamped() {
            return Err(Reason::Slow.because("it asks about names, and does not read the answers"));
        }
        match message {
            // The rank's own join may be waiting for it.
            ToService::Seen(..) => self.case.pass_on(message),
            _ => drop(self.queue.send(message).await),
        }
        Ok(())
    }

    /// Waits for encoded messages for the rank. Cancelling it loses nothing.
    pub async fn news(&self) -> Vec<u8> {
        let Case { library, job, ticket, .. } = &self.case;
        let take = |book: &mut Book| Some(book.take_news(ticket.rank)).filter(|it| !it.is_empty());
        library.wait_for(|books| books.of_tenant(job, *ticket).and_then(take)).await
    }
}

impl Drop for Clerk {
    fn drop(&mut self) {
        self.task.abort();
        let Case { library, job, ticket, .. } = &self.case;
        library.change(|books| {
            books.evict(job, *ticket, now());
            library.publish(NameNews::Gone(job.clone(), *ticket));
        });
    }
}

impl Case {
    /// Does nothing once a later process has the rank.
    fn edit<R>(&self, edit: impl FnOnce(&mut Book) -> R) -> Option<R> {
        self.library.change(|books| books.of_tenant(&self.job, self.ticket).map(edit))
    }

    fn is_swamped(&self) -> bool {
        let is_swamped = |book: &mut Book| book.is_swamped(self.ticket.rank);
        self.library.consult(|books| books.of(&self.job).is_some_and(is_swamped))
    }

    fn pass_on(&self, message: ToService) {
        self.edit(|book| book.table.hear(self.ticket.rank, message, now()));
    }

    fn commit(&self, book: &mut Book, change: &Request) {
        book.table.apply(self.ticket.rank, change, now());
        self.library.publish(NameNews::Change(self.job.clone(), self.ticket, change.clone()));
    }

    /// The weightiest answer of the job's other daemons, each of which has had all news before.
    async fn ask_others(&self, question: NameQuestion) -> Option<Rival> {
        self.cluster.as_ref()?.ask_about_name(&self.job, question).await
    }

    fn admit(&self, message: &ToService, request: &Request) -> Result<(), Refusal> {
        if request.adds_entry() && self.is_swamped() {
            return Err(Refusal::Unavailable("this rank leaves the answers unread".into()));
        }
        self.library.consult(|books| {
            books.admit(&self.job, message)?;
            books.of(&self.job).map_or(Ok(()), |book| book.table.admit(self.ticket.rank, request))
        })
    }

    async fn serve(&self, message: ToService) {
        let (number, request) = match &message {
            ToService::Ask(number, request) => (*number, request),
            ToService::Restore(request @ (Request::Claim(..) | Request::Join(..))) => {
                if self.admit(&message, request).is_ok() {
                    self.edit(|book| self.commit(book, request));
                }
                return;
            }
            ToService::Restore(_) => return,
            ToService::Withdraw(_) | ToService::Seen(..) => return self.pass_on(message),
        };
        if Instant::now() < self.settled_at {
            sleep_until(self.settled_at).await;
        }
        let answer = match (self.admit(&message, request), request) {
            (Err(refusal), _) => Answer::Refused(refusal),
            (_, Request::Claim(name, id)) => self.claim(name, *id).await,
            (_, Request::Lookup(name)) => self.look_up(name).await,
            (_, Request::Release(name, _) | Request::Join(name, _) | Request::Leave(name, _)) => {
                self.edit(|book| self.commit(book, request));
                let everywhere = self.ask_others(NameQuestion::Spread(name.clone()));
                tokio::join!(everywhere, self.library.spread(&self.job, name));
                Answer::Done
            }
            (_, Request::Await(_) | Request::Watch(_) | Request::Unwatch(_)) => {
                return self.pass_on(message);
            }
        };
        self.edit(|book| book.tell(self.ticket.rank, FromService::Answer(number, answer)));
    }

    async fn look_up(&self, name: &Name) -> Answer {
        if let Some(holder) = self.library.consult(|books| books.of(&self.job)?.table.holder(name))
        {
            return Answer::Found(holder);
        }
        match self.ask_others(NameQuestion::Holder(name.clone())).await {
            Some(Rival::Holds(holder)) => Answer::Found(holder),
            _ => Answer::Missing,
        }
    }

    async fn claim(&self, name: &Name, id: u64) -> Answer {
        let holder = Holder { rank: self.ticket.rank, id };
        loop {
            let mut rival = self.edit(|book| book.reserve(name, holder)).flatten();
            if rival.is_none() {
                rival = self.ask_others(NameQuestion::Rival(name.clone(), holder)).await;
                let decide = |book: &mut Book| {
                    let is_free = book.table.holder(name).is_none_or(|other| other == holder);
                    let has_won = book.unreserve(name, holder) && is_free && rival.is_none();
                    has_won.then(|| self.commit(book, &Request::Claim(name.clone(), id)))
                };
                match self.edit(decide) {
                    Some(Some(())) => return Answer::Done,
                    Some(None) => {}
                    None => {
                        return Answer::Refused(Refusal::Unavailable(
                            "a later process has this rank".into(),
                        ));
                    }
                }
            }
            if let Some(Rival::Holds(other)) = rival {
                return Answer::Taken(other);
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}
