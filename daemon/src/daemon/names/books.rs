//! The mailbox and segment names of every named job. No I/O, and no clock of its own.
//!
//! Each daemon decides for its own ranks, and keeps a copy of what every other's hold. A name is
//! reserved, then checked with the job's other daemons, and only then held. Of two reservations at
//! once, the lesser holder's stands.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use unisono::names::Table;
use unisono_drivers::Nanos;
use unisono_uapi::Rank;
use unisono_uapi::cluster::{JobName, NameNews, Rival};
use unisono_uapi::control::{self, ToRank};
use unisono_uapi::named::Ticket;
use unisono_uapi::names::{FromService, Holder, MAX_ENTRIES, Name, Refusal, Request, ToService};

/// The most entries of one user's ranks on a node.
const MOST_ENTRIES_OF_USER: usize = 10 * MAX_ENTRIES;
/// The most news that a rank may leave unread, and still be served.
const MOST_UNREAD_BYTES: usize = 32 << 20;

/// A process that holds a rank.
struct Tenant {
    ticket: Ticket,
    /// Its daemon, unless that is this one.
    node: Option<SocketAddr>,
    unread: Vec<u8>,
}

/// One job's names.
#[derive(Default)]
pub struct Book {
    pub table: Table,
    tenants: HashMap<Rank, Tenant>,
    reserved: HashMap<Name, Holder>,
}

impl Book {
    /// Makes `ticket` its rank's tenant, unless a later one is. Returns whether it is.
    fn seat(&mut self, ticket: Ticket, node: Option<SocketAddr>, now: Nanos) -> bool {
        let order = |ticket: Ticket| (ticket.epoch, ticket.incarnation);
        match self.tenants.get(&ticket.rank).map(|tenant| tenant.ticket) {
            Some(sitting) if order(sitting) >= order(ticket) => return sitting == ticket,
            Some(sitting) => self.evict(sitting, now),
            None => {}
        }
        self.tenants.insert(ticket.rank, Tenant { ticket, node, unread: Vec::new() });
        true
    }

    fn evict(&mut self, ticket: Ticket, now: Nanos) {
        if self.tenants.get(&ticket.rank).is_some_and(|tenant| tenant.ticket == ticket) {
            self.tenants.remove(&ticket.rank);
            self.reserved.retain(|_, holder| holder.rank != ticket.rank);
            self.table.forget(ticket.rank, now);
        }
    }

    /// Leaves `rank` with just these holdings. Those that it had already are not touched.
    fn replace(&mut self, rank: Rank, holdings: Vec<Request>, now: Nanos) {
        let kept: HashSet<_> = holdings.iter().collect();
        let stale = self.table.holdings(rank).filter(|held| !kept.contains(held));
        let undoings: Vec<_> = stale.filter_map(Request::opposite).collect();
        undoings.iter().chain(&holdings).for_each(|change| self.table.apply(rank, change, now));
    }

    /// Reserves `name` unless it is held, or reserved already.
    pub fn reserve(&mut self, name: &Name, holder: Holder) -> Option<Rival> {
        let held = self.table.holder(name).filter(|&other| other != holder).map(Rival::Holds);
        held.or_else(|| {
            (*self.reserved.entry(name.clone()).or_insert(holder) != holder)
                .then_some(Rival::Claims)
        })
    }

    /// Ends a reservation. Returns whether it still stood.
    pub fn unreserve(&mut self, name: &Name, holder: Holder) -> bool {
        self.reserved.get(name) == Some(&holder) && self.reserved.remove(name).is_some()
    }

    /// Who stands in the way of another daemon's reservation. One of this daemon's may give way.
    pub fn rival(&mut self, name: &Name, holder: Holder) -> Option<Rival> {
        match (self.table.holder(name), self.reserved.get(name)) {
            (Some(other), _) if other != holder => Some(Rival::Holds(other)),
            (_, Some(&own)) if own < holder => Some(Rival::Claims),
            _ => self.reserved.remove(name).and(None),
        }
    }

    pub fn tell(&mut self, rank: Rank, news: FromService) {
        self.pass_mail_on();
        self.post(rank, news);
    }

    fn post(&mut self, rank: Rank, news: FromService) {
        if let Some(tenant) = self.tenants.get_mut(&rank).filter(|tenant| tenant.node.is_none()) {
            tenant.unread.extend(control::encode(&ToRank::Names(news)));
        }
    }

    fn pass_mail_on(&mut self) {
        self.table.take_mail().into_iter().for_each(|(rank, news)| self.post(rank, news));
    }

    /// What `rank` is to be sent, encoded.
    pub fn take_news(&mut self, rank: Rank) -> Vec<u8> {
        self.pass_mail_on();
        self.tenants.get_mut(&rank).map(|it| std::mem::take(&mut it.unread)).unwrap_or_default()
    }

    pub fn is_swamped(&self, rank: Rank) -> bool {
        self.tenants.get(&rank).is_some_and(|tenant| tenant.unread.len() > MOST_UNREAD_BYTES)
    }

    fn own_tenants(&self) -> impl Iterator<Item = Ticket> {
        self.tenants.values().filter(|tenant| tenant.node.is_none()).map(|tenant| tenant.ticket)
    }
}

#[derive(Default)]
pub struct Books(BTreeMap<JobName, Book>);

impl Books {
    pub fn of(&mut self, job: &JobName) -> Option<&mut Book> {
        self.0.get_mut(job)
    }

    /// The book of a rank of this node, unless a later process has taken its place.
    pub fn of_tenant(&mut self, job: &JobName, ticket: Ticket) -> Option<&mut Book> {
        self.of(job)
            .filter(|book| book.tenants.get(&ticket.rank).is_some_and(|it| it.ticket == ticket))
    }

    pub fn seat(
        &mut self,
        job: &JobName,
        ticket: Ticket,
        node: Option<SocketAddr>,
        now: Nanos,
    ) -> Option<&mut Book> {
        let book = self.0.entry(job.clone()).or_default();
        book.seat(ticket, node, now).then_some(book)
    }

    pub fn evict(&mut self, job: &JobName, ticket: Ticket, now: Nanos) {
        self.of(job).into_iter().for_each(|book| book.evict(ticket, now));
        if self.of(job).is_some_and(|book| book.tenants.is_empty()) {
            self.0.remove(job);
        }
    }

    /// Whether a message from one of this node's ranks is within the limits of its user.
    pub fn admit(&self, job: &JobName, message: &ToService) -> Result<(), Refusal> {
        let (ToService::Ask(_, request) | ToService::Restore(request)) = message else {
            return Ok(());
        };
        let books = self.0.iter().filter(|(other, _)| other.uid == job.uid).map(|(_, book)| book);
        let entries =
            |book: &Book| book.own_tenants().map(|it| book.table.entries(it.rank)).sum::<usize>();
        match request.adds_entry() && books.map(entries).sum::<usize>() >= MOST_ENTRIES_OF_USER {
            true => Err(Refusal::Unavailable(format!(
                "this user has {MOST_ENTRIES_OF_USER} on this node, which is the limit"
            ))),
            false => Ok(()),
        }
    }

    /// Takes in what the daemon at `node` says of its ranks.
    pub fn learn(&mut self, node: SocketAddr, news: NameNews, now: Nanos) {
        match news {
            NameNews::Tenants(tickets) => {
                let kept: HashSet<_> = tickets.iter().map(|ticket| ticket.incarnation).collect();
                let is_gone =
                    |it: &&Tenant| it.node == Some(node) && !kept.contains(&it.ticket.incarnation);
                let gone = self.0.iter().flat_map(|(job, book)| {
                    book.tenants.values().filter(is_gone).map(|tenant| (job.clone(), tenant.ticket))
                });
                gone.collect::<Vec<_>>()
                    .iter()
                    .for_each(|(job, ticket)| self.evict(job, *ticket, now));
            }
            NameNews::Holdings(job, ticket, holdings) => {
                if let Some(book) = self.seat(&job, ticket, Some(node), now) {
                    book.replace(ticket.rank, holdings, now);
                }
            }
            NameNews::Change(job, ticket, change) => {
                if let Some(book) = self.seat(&job, ticket, Some(node), now) {
                    book.table.apply(ticket.rank, &change, now);
                }
            }
            NameNews::Gone(job, ticket) => self.evict(&job, ticket, now),
        }
    }

    /// What brings any copy of this node's holdings up to date.
    pub fn summary(&self) -> Vec<NameNews> {
        let (mut news, mut tickets) = (Vec::new(), Vec::new());
        for (job, book) in &self.0 {
            for ticket in book.own_tenants() {
                let holdings = book.table.holdings(ticket.rank).cloned().collect();
                news.push(NameNews::Holdings(job.clone(), ticket, holdings));
                tickets.push(ticket);
            }
        }
        news.insert(0, NameNews::Tenants(tickets));
        news
    }

    pub fn tick(&mut self, now: Nanos) {
        self.0.values_mut().for_each(|book| book.table.tick(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use unisono_uapi::names::Space;

    fn job() -> JobName {
        JobName { name: "job".into(), uid: 1 }
    }

    fn ticket(rank: u32, epoch: u64) -> Ticket {
        Ticket { job: 1, size: 4, rank: Rank(rank), epoch, incarnation: epoch }
    }

    #[test]
    fn of_two_reservations_at_once_exactly_one_stands() {
        let name = Name::new(Space::Mailbox, "a");
        let holders = [0, 1].map(|rank| Holder { rank: Rank(rank), id: 0 });
        for first in [0, 1] {
            let mut books = [Book::default(), Book::default()];
            (0..2).for_each(|at| assert_eq!(books[at].reserve(&name, holders[at]), None));
            let rivals = [first, 1 - first].map(|at| (at, books[1 - at].rival(&name, holders[at])));
            let stands = |(at, rival): &(usize, Option<Rival>)| {
                books[*at].unreserve(&name, holders[*at]) && rival.is_none()
            };
            let winners: Vec<_> = rivals.into_iter().filter(stands).map(|(at, _)| at).collect();
            assert_eq!(winners, [0]);
        }
    }

    #[test]
    fn once_a_partition_heals_all_find_the_same_owner_of_a_name_that_was_given_twice() {
        let (name, node) = (Name::new(Space::Mailbox, "a"), "[::1]:1".parse().unwrap());
        let mut sides = [0, 1].map(|rank| {
            let mut books = Books::default();
            let book = books.seat(&job(), ticket(rank, 1 + u64::from(rank)), None, 0).unwrap();
            book.table.apply(Rank(rank), &Request::Claim(name.clone(), 0), 0);
            books
        });
        let owner = |books: &mut Books| books.of(&job()).unwrap().table.holder(&name).unwrap().rank;
        let summaries = [1, 0].map(|side| sides[side].summary());
        for (books, news) in sides.iter_mut().zip(summaries) {
            news.into_iter().for_each(|news| books.learn(node, news, 0));
            assert_eq!(owner(books), Rank(0));
            books.evict(&job(), ticket(0, 1), 0);
            assert_eq!(owner(books), Rank(1));
        }
    }

    #[test]
    fn a_rank_s_earlier_holder_keeps_no_names_whatever_the_order_of_the_news() {
        let (name, node) = (|text| Name::new(Space::Mailbox, text), "[::1]:1".parse().unwrap());
        let claim =
            |epoch, text| NameNews::Change(job(), ticket(2, epoch), Request::Claim(name(text), 0));
        for news in [[claim(1, "old"), claim(2, "new")], [claim(2, "new"), claim(1, "old")]] {
            let mut books = Books::default();
            news.into_iter().for_each(|news| books.learn(node, news, 0));
            books.learn(node, NameNews::Gone(job(), ticket(2, 1)), 0);
            let table = &books.of(&job()).unwrap().table;
            assert!(table.holder(&name("old")).is_none() && table.holder(&name("new")).is_some());
            books.learn(node, NameNews::Tenants(Vec::new()), 0);
            assert!(books.of(&job()).is_none());
        }
    }
}
