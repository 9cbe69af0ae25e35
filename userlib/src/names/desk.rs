//! A rank's questions to the name service, their answers, and all that it has been granted.

use super::Table;
use foldhash::HashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use unisono_drivers::Nanos;
use unisono_uapi::Rank;
use unisono_uapi::names::*;

/// How long after the service's news was read a copy of a set can be trusted. It is well within
/// the time for which the service holds a join back.
const FRESH: Nanos = 100_000_000;
/// How long a restarted daemon may take to hear of a member. By then its node would count as down.
pub(super) const DOUBT: Nanos = 10_000_000_000;

/// Stands for one request, until its answer is taken or it is abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

/// Takes messages to the service, at once and in order.
pub trait Courier: Debug + Send {
    /// If the way is lost, so is the message.
    fn carry(&mut self, message: ToService);

    /// Takes a note from another rank, which only a job without an agent has a use for.
    fn take_in(&mut self, _from: Rank, _note: AmongRanks) {}
}

/// This rank's copy of a set.
#[derive(Debug, Default)]
pub struct Members {
    /// Differs after every change, and is never 0.
    pub version: u64,
    /// In order, so that those of one rank are adjacent.
    pub holders: Vec<Holder>,
}

#[derive(Debug)]
struct Watch {
    count: usize,
    /// The number of the question that began it.
    since: u64,
    copy: Option<Members>,
    /// Members that a restarted service has not listed, and that stay until the doubt ends.
    doubtful: BTreeSet<Holder>,
}

#[derive(Debug)]
struct Question {
    request: Request,
    answer: Option<Answer>,
    is_wanted: bool,
}

#[derive(Debug, Default)]
enum Route {
    /// The only rank of a job serves itself.
    #[default]
    Unused,
    Own(Box<Table>),
    Far(Box<dyn Courier>),
    Lost(String),
}

/// Where a rank asks about names. No call blocks.
#[derive(Debug, Default)]
pub struct Desk {
    route: Route,
    /// The latest ticket's number.
    issued: u64,
    questions: BTreeMap<u64, Question>,
    /// Claims and joins, each with the number of the question that made it, and whether that has
    /// been granted.
    held: HashMap<Request, (u64, bool)>,
    watches: HashMap<Name, Watch>,
    changes: u64,
    read_at: Nanos,
    /// The service is a daemon, which after a restart may answer before it has heard from the others.
    pub(crate) may_hear_too_little: bool,
    doubt_ends: Option<Nanos>,
}

impl Desk {
    /// Sends a request.
    pub fn ask(&mut self, request: Request) -> Ticket {
        self.submit(request, true)
    }

    /// Sends a request whose answer nobody will take.
    pub fn tell(&mut self, request: Request) {
        self.submit(request, false);
    }

    /// The answer, once it has come. That spends the ticket.
    pub fn take(&mut self, Ticket(number): Ticket) -> Option<Answer> {
        self.questions.get(&number)?.answer.as_ref()?;
        self.questions.remove(&number)?.answer
    }

    /// Spends a ticket unanswered. A claim, join or watch is undone, whether or not it had
    /// succeeded. A spent ticket is ignored.
    pub fn abandon(&mut self, Ticket(number): Ticket) {
        let Some(question) = self.questions.get_mut(&number).filter(|it| it.is_wanted) else {
            return;
        };
        question.is_wanted = false;
        let (request, answer) = (question.request.clone(), question.answer.clone());
        if answer.is_some() || matches!(request, Request::Await(_) | Request::Watch(_)) {
            self.questions.remove(&number);
        }
        let must_undo = match request {
            Request::Await(_) if answer.is_none() => return self.send(ToService::Withdraw(number)),
            Request::Watch(_) => !matches!(answer, Some(Answer::Refused(_))),
            _ => self.held.get(&request).is_some_and(|&(maker, _)| maker == number),
        };
        request.opposite().filter(|_| must_undo).into_iter().for_each(|undo| self.tell(undo));
    }

    /// The copy of a watched set. There is none until the `Watch` is answered, and for a moment
    /// after this rank was too slow to take a change: the desk asks for another by itself.
    pub fn members(&self, set: &Name) -> Option<&Members> {
        self.watches.get(set)?.copy.as_ref()
    }

    /// Whether `set` is watched, and its copy on the way.
    pub fn is_awaiting(&self, set: &Name) -> bool {
        self.watches.get(set).is_some_and(|watch| watch.copy.is_none())
    }

    /// Grows whenever an answer comes or a set changes. While it stands still, so does all else.
    #[inline]
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Whether the service's news was read so shortly before `now` that no join can have been
    /// answered without this rank's knowledge.
    #[inline]
    pub fn is_fresh(&self, now: Nanos) -> bool {
        now.saturating_sub(self.read_at) < FRESH
    }

    fn submit(&mut self, request: Request, is_wanted: bool) -> Ticket {
        self.issued += 1;
        let number = self.issued;
        let at_once = match (request.name().check(), &self.route) {
            (Err(refusal), _) => Some(Answer::Refused(refusal)),
            (_, Route::Lost(why)) => Some(Answer::Refused(Refusal::Unavailable(why.clone()))),
            _ => None,
        };
        let at_once = self.note(number, &request).filter(|_| at_once.is_none()).or(at_once);
        let question = Question { request: request.clone(), answer: None, is_wanted };
        self.questions.insert(number, question);
        match at_once {
            Some(answer) => self.settle(number, answer),
            None => self.send(ToService::Ask(number, request)),
        }
        Ticket(number)
    }

    /// Notes what a request does to this rank's holdings. Returns its answer, if that is known.
    fn note(&mut self, number: u64, request: &Request) -> Option<Answer> {
        match request {
            Request::Claim(..) | Request::Join(..) => {
                self.held.entry(request.clone()).or_insert((number, false));
            }
            Request::Release(..) | Request::Leave(..) => {
                self.held.remove(&request.opposite()?);
            }
            Request::Watch(set) => {
                let begun =
                    Watch { count: 0, since: number, copy: None, doubtful: BTreeSet::new() };
                let watch = self.watches.entry(set.clone()).or_insert(begun);
                watch.count += 1;
                return watch.copy.as_ref().map(|_| Answer::Done);
            }
            Request::Unwatch(set) => return (!self.drop_watch(set)).then_some(Answer::Done),
            Request::Lookup(_) | Request::Await(_) => {}
        }
        None
    }

    /// Returns whether that was the last.
    fn drop_watch(&mut self, set: &Name) -> bool {
        let Some(watch) = self.watches.get_mut(set) else { return false };
        watch.count -= 1;
        watch.count == 0 && self.watches.remove(set).is_some()
    }

    fn settle(&mut self, number: u64, answer: Answer) {
        let Some(mut question) = self.questions.remove(&number) else { return };
        if question.answer.is_none() {
            self.changes += 1;
            match (self.held.get_mut(&question.request), &question.request, &answer) {
                (Some((maker, is_granted)), _, Answer::Done) if *maker <= number => {
                    *is_granted = true
                }
                (Some((maker, _)), request, _) if *maker == number => _ = self.held.remove(request),
                (_, Request::Watch(set), Answer::Refused(_)) => _ = self.drop_watch(set),
                _ => {}
            }
            question.answer = Some(answer);
        }
        if question.is_wanted {
            self.questions.insert(number, question);
        }
    }

    fn send(&mut self, message: ToService) {
        if matches!(self.route, Route::Unused) {
            self.route = Route::Own(Box::default());
        }
        match &mut self.route {
            Route::Far(courier) => courier.carry(message),
            Route::Own(table) => {
                table.hear(Rank(0), message, 0);
                table.take_mail().into_iter().for_each(|(_, news)| self.hear(news));
            }
            Route::Unused | Route::Lost(_) => {}
        }
    }
}

/// For whoever leads to the service.
impl Desk {
    /// Turns to a service that knows nothing of this rank: tells it all that the rank holds, and
    /// asks again what is unanswered.
    pub fn connect(&mut self, mut courier: Box<dyn Courier>) {
        let granted = self.held.iter().filter(|(_, (_, is_granted))| *is_granted);
        granted.for_each(|(request, _)| courier.carry(ToService::Restore(request.clone())));
        for (&number, question) in self.questions.iter().filter(|(_, it)| it.answer.is_none()) {
            courier.carry(ToService::Ask(number, question.request.clone()));
        }
        for (set, watch) in &self.watches {
            courier.carry(ToService::Ask(watch.since, Request::Watch(set.clone())));
        }
        self.route = Route::Far(courier);
    }

    /// Refuses every request, now and to come. Copies of sets stay as they are.
    pub fn disconnect(&mut self, why: &str) {
        self.route = Route::Lost(why.into());
        for number in self.questions.keys().copied().collect::<Vec<_>>() {
            self.settle(number, Answer::Refused(Refusal::Unavailable(why.into())));
        }
        self.watches.retain(|_, watch| watch.copy.is_some());
    }

    /// Whether it has a use for the service's news.
    pub fn is_listening(&self) -> bool {
        !self.watches.is_empty() || self.questions.values().rev().any(|it| it.answer.is_none())
    }

    /// Takes the body of a note from another rank.
    #[cold]
    pub fn take_note(&mut self, from: Rank, body: &[u8]) -> Result<(), &'static str> {
        let note =
            postcard::from_bytes(body).map_err(|_| "it sent a malformed note about names")?;
        if let Route::Far(courier) = &mut self.route {
            courier.take_in(from, note);
        }
        Ok(())
    }

    /// Whether it has a copy of a set, which is not [fresh](Self::is_fresh).
    pub fn is_stale(&self, now: impl FnOnce() -> Nanos) -> bool {
        !self.watches.is_empty() && !self.is_fresh(now())
    }

    /// Says that all news is about to be read.
    #[inline]
    pub fn note_reading(&mut self, now: impl FnOnce() -> Nanos) {
        if !self.watches.is_empty() {
            self.read_at = now();
            if self.doubt_ends.is_some_and(|end| end <= self.read_at) {
                self.end_doubt();
            }
        }
    }

    /// The members that the service has still not heard of have left while it was away.
    #[cold]
    fn end_doubt(&mut self) {
        (self.doubt_ends, self.changes) = (None, self.changes + 1);
        for Watch { copy, doubtful, .. } in self.watches.values_mut() {
            if let Some(copy) = copy {
                copy.holders.retain(|member| !doubtful.contains(member));
                copy.version = self.changes;
            }
            doubtful.clear();
        }
    }

    /// Takes a message from the service.
    pub fn hear(&mut self, news: FromService) {
        self.changes += 1;
        let version = self.changes;
        match news {
            // A copy that was asked for again is not coming.
            FromService::Answer(number, Answer::Refused(_))
                if !self.questions.contains_key(&number) =>
            {
                self.watches.retain(|_, watch| watch.since != number)
            }
            FromService::Answer(number, answer) => self.settle(number, answer),
            FromService::Members(number, set, mut holders) => {
                // The copy for an earlier watch would not be kept up to date.
                if let Some(watch) = self.watches.get_mut(&set).filter(|it| it.since <= number) {
                    // Only a new service sends a second copy. A broadcast must not skip a member
                    // that this one has yet to hear of.
                    if let Some(old) = watch.copy.take().filter(|_| self.may_hear_too_little) {
                        watch.doubtful.extend(old.holders);
                        self.doubt_ends = Some(self.read_at + DOUBT);
                    }
                    watch.doubtful.retain(|member| holders.binary_search(member).is_err());
                    holders.extend(&watch.doubtful);
                    holders.sort();
                    watch.copy = Some(Members { version, holders });
                }
            }
            FromService::Change { set, version: seen, member, is_in } => {
                if let Some(Watch { copy: Some(copy), doubtful, .. }) = self.watches.get_mut(&set) {
                    doubtful.remove(&member);
                    copy.version = version;
                    match (copy.holders.binary_search(&member), is_in) {
                        (Err(at), true) => copy.holders.insert(at, member),
                        (Ok(at), false) => _ = copy.holders.remove(at),
                        _ => {}
                    }
                }
                self.send(ToService::Seen(set, seen));
            }
            FromService::Lapsed(set) => {
                if let Some(watch) = self.watches.get_mut(&set) {
                    watch.copy = None;
                    let again = ToService::Ask(watch.since, Request::Watch(set));
                    self.send(again);
                }
            }
        }
    }
}
