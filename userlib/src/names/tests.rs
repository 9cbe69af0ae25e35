//! Desks and a table, joined by queues.

use super::*;
use std::collections::VecDeque;
use std::sync::mpsc;
use unisono_drivers::Nanos;
use unisono_uapi::Rank;
use unisono_uapi::names::{FromService, MAX_ENTRIES, ToService};

impl Courier for mpsc::Sender<ToService> {
    fn carry(&mut self, message: ToService) {
        let _ = self.send(message);
    }
}

struct Client {
    desk: Desk,
    up: mpsc::Receiver<ToService>,
    down: VecDeque<FromService>,
    is_stopped: bool,
}

struct World {
    table: Table,
    ranks: Vec<Client>,
    now: Nanos,
}

impl World {
    fn new(ranks: usize) -> Self {
        let client = |_| {
            let (desk, down) = Default::default();
            Client { desk, up: mpsc::channel().1, down, is_stopped: false }
        };
        let mut world =
            Self { table: Table::default(), ranks: (0..ranks).map(client).collect(), now: 0 };
        world.restart();
        world
    }

    /// Replaces the service, and loses what was on the way.
    fn restart(&mut self) {
        self.table = Table::default();
        for client in &mut self.ranks {
            let (courier, up) = mpsc::channel();
            (client.up, client.down) = (up, VecDeque::new());
            client.desk.connect(Box::new(courier));
        }
    }

    /// Passes one message up from `rank`, and one down. Returns whether there was either.
    fn step(&mut self, rank: usize) -> bool {
        let message = self.ranks[rank].up.try_recv().ok();
        let has_moved =
            message.map(|it| self.table.hear(Rank(rank as u32), it, self.now)).is_some();
        self.table.tick(self.now);
        for (to, news) in self.table.take_mail() {
            self.ranks[to.index()].down.push_back(news);
        }
        let client = &mut self.ranks[rank];
        let news = client.down.pop_front_if(|_| !client.is_stopped);
        news.map(|news| client.desk.hear(news)).is_some() || has_moved
    }

    fn settle(&mut self) {
        self.step(0);
        while (0..self.ranks.len()).filter(|&rank| self.step(rank)).count() > 0 {}
    }

    fn begin(&mut self, rank: usize, request: Request) -> Ticket {
        self.ranks[rank].desk.ask(request)
    }

    fn answer(&mut self, rank: usize, ticket: Ticket) -> Option<Answer> {
        self.settle();
        self.ranks[rank].desk.take(ticket)
    }

    fn ask(&mut self, rank: usize, request: Request) -> Answer {
        let ticket = self.begin(rank, request);
        self.answer(rank, ticket).expect("an answer")
    }

    fn copy(&self, rank: usize, set: &Name) -> Option<Vec<Holder>> {
        self.ranks[rank].desk.members(set).map(|it| it.holders.clone())
    }
}

fn name(text: impl ToString) -> Name {
    Name::new(Space::Mailbox, text.to_string())
}

fn holder(rank: u32, id: u64) -> Holder {
    Holder { rank: Rank(rank), id }
}

#[test]
fn a_name_has_one_holder_and_goes_with_it() {
    let mut world = World::new(3);
    let wait = world.begin(2, Request::Await(name("a")));
    assert_eq!(world.answer(2, wait), None);
    assert_eq!(world.ask(0, Request::Claim(name("a"), 7)), Answer::Done);
    assert_eq!(world.answer(2, wait), Some(Answer::Found(holder(0, 7))));
    assert_eq!(world.ask(0, Request::Claim(name("a"), 8)), Answer::Taken(holder(0, 7)));
    assert_eq!(world.ask(1, Request::Claim(Name::new(Space::Segment, "a"), 7)), Answer::Done);
    world.ask(1, Request::Release(name("a"), 7));
    assert_eq!(world.ask(1, Request::Lookup(name("a"))), Answer::Found(holder(0, 7)));
    world.table.forget(Rank(0), 0);
    assert_eq!(world.ask(1, Request::Lookup(name("a"))), Answer::Missing);
}

#[test]
fn an_abandoned_request_leaves_nothing_and_takes_nothing_older() {
    let mut world = World::new(1);
    world.ask(0, Request::Claim(name("kept"), 1));
    for is_answered in [false, true] {
        let (claim, join) = (Request::Claim(name("a"), 1), Request::Join(name("a"), 1));
        let (watch, wait) = (Request::Watch(name("a")), Request::Await(name("b")));
        for request in [claim, join, watch, wait, Request::Claim(name("kept"), 1)] {
            let ticket = world.begin(0, request);
            if is_answered {
                world.settle();
            }
            world.ranks[0].desk.abandon(ticket);
            assert_eq!(world.answer(0, ticket), None);
            assert_eq!(world.table.entries(Rank(0)), 1);
        }
    }
}

#[test]
fn a_stopped_watcher_holds_a_join_back_for_a_second_and_then_catches_up() {
    let (mut world, set) = (World::new(2), name("set"));
    world.ask(0, Request::Watch(set.clone()));
    world.ranks[0].is_stopped = true;
    let join = world.begin(1, Request::Join(set.clone(), 5));
    assert_eq!(world.answer(1, join), None);
    assert_eq!(world.table.deadline(), Some(WATCHER_PATIENCE));
    world.now = WATCHER_PATIENCE;
    assert_eq!(world.answer(1, join), Some(Answer::Done));
    assert_eq!(world.ask(1, Request::Join(set.clone(), 6)), Answer::Done);
    world.ranks[0].is_stopped = false;
    while !world.ranks[0].down.is_empty() {
        let news = world.ranks[0].down.pop_front().unwrap();
        world.ranks[0].desk.hear(news);
    }
    assert!(world.ranks[0].desk.is_awaiting(&set), "the copy that lacks member 6 is not offered");
    world.settle();
    assert_eq!(world.copy(0, &set), Some(vec![holder(1, 5), holder(1, 6)]));
    assert_eq!(world.table.deadline(), None);
}

#[test]
fn a_new_service_is_told_everything() {
    let (mut world, set) = (World::new(2), name("set"));
    world.ask(0, Request::Claim(name("kept"), 1));
    world.ask(0, Request::Claim(name("given back"), 1));
    world.ask(0, Request::Join(set.clone(), 1));
    world.ask(1, Request::Watch(set.clone()));
    world.ranks[0].desk.tell(Request::Release(name("given back"), 1));
    let wait = world.begin(1, Request::Await(name("late")));
    world.begin(0, Request::Claim(name("late"), 2));
    world.restart();
    assert_eq!(world.answer(1, wait), Some(Answer::Found(holder(0, 2))));
    assert_eq!(world.table.holder(&name("kept")), Some(holder(0, 1)));
    assert_eq!(world.table.holder(&name("given back")), None);
    assert_eq!(world.copy(1, &set), Some(vec![holder(0, 1)]));
}

#[test]
fn limits_are_refused_by_a_lone_rank_too() {
    let mut desk = Desk::default();
    let mut ask = |request| {
        let ticket = desk.ask(request);
        desk.take(ticket).unwrap()
    };
    for len in [0, 256] {
        let refusal = Answer::Refused(Refusal::Length(len));
        assert_eq!(ask(Request::Claim(name("x".repeat(len)), 0)), refusal);
    }
    (0..MAX_ENTRIES).for_each(|at| assert_eq!(ask(Request::Claim(name(at), 0)), Answer::Done));
    assert_eq!(ask(Request::Watch(name("more"))), Answer::Refused(Refusal::TooMany));
    assert_eq!(ask(Request::Await(name(5))), Answer::Found(holder(0, 0)));
    ask(Request::Release(name(0), 0));
    assert_eq!(ask(Request::Claim(name("x".repeat(255)), 0)), Answer::Done);
}

#[test]
fn in_any_order_an_answered_join_is_in_every_copy() {
    for seed in unisono_drivers::sim::seeds(300) {
        let (mut world, mut rng, set) = (World::new(4), fastrand::Rng::with_seed(seed), name("s"));
        let (mut joins, mut joined) = (Vec::new(), Vec::new());
        for id in 0..200 {
            let rank = rng.usize(..4);
            match rng.u32(..12) {
                0 => joins.push((
                    holder(rank as u32, id),
                    world.begin(rank, Request::Join(set.clone(), id)),
                )),
                1 => world.ranks[rank].desk.tell(Request::Watch(set.clone())),
                2 => world.ranks[rank].desk.tell(Request::Unwatch(set.clone())),
                _ => _ = world.step(rank),
            }
            let is_done = |(member, ticket): &mut (Holder, Ticket)| {
                world.ranks[member.rank.index()].desk.take(*ticket).is_some()
            };
            joined.extend(joins.extract_if(.., is_done).map(|(member, _)| member));
            for copy in (0..4).filter_map(|rank| world.copy(rank, &set)) {
                assert!(joined.iter().all(|member| copy.contains(member)), "seed {seed}");
            }
        }
        assert!(joins.iter().all(|&(it, ticket)| world.answer(it.rank.index(), ticket).is_some()));
    }
}

#[test]
fn a_member_that_a_restarted_daemon_has_yet_to_hear_of_stays_in_the_copy_for_a_while() {
    let (mut world, set) = (World::new(3), name("s"));
    world.ranks[0].desk.may_hear_too_little = true;
    world.ranks[0].desk.tell(Request::Watch(set.clone()));
    (1..3).for_each(|rank| world.ranks[rank].desk.tell(Request::Join(set.clone(), 7)));
    world.settle();
    world.restart();
    let both = [holder(1, 7), holder(2, 7)];
    while world.step(0) {}
    assert_eq!(world.copy(0, &set).unwrap(), both);
    // One is heard of late, and the other never.
    while world.step(1) | world.step(0) {}
    world.ranks[0].desk.note_reading(|| desk::DOUBT - 1);
    assert_eq!(world.copy(0, &set).unwrap(), both);
    world.ranks[0].desk.note_reading(|| desk::DOUBT);
    assert_eq!(world.copy(0, &set).unwrap(), both[..1]);
}
