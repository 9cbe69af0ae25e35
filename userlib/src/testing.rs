//! Runs a job's ranks as threads, inside `cargo test`.
//!
//! ```
//! let sums = unisono::testing::run(3, |endpoint| {
//!     let (rank, size) = (endpoint.rank().0, endpoint.size());
//!     endpoint.send((rank + 1) % size, 0, &[rank])?;
//!     let mut from_left = [0u32];
//!     endpoint.recv((rank + size - 1) % size, 0, &mut from_left)?;
//!     Ok(rank + from_left[0])
//! });
//! assert_eq!(sums, [2, 1, 3]);
//! ```

use crate::job::{self, Agent};
use crate::names::Table;
use crate::{Endpoint, Result, Settings};
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use unisono_drivers::now;
use unisono_uapi::Rank;
use unisono_uapi::control::{self, Card, Departure, FromRank, Plan, ToRank};

/// Runs `body` once for each of `ranks` endpoints, over the real shared-memory driver, and returns
/// the results in rank order.
///
/// # Panics
/// With the first panic or error of a rank. The other ranks get errors that name it, so a failed
/// test ends instead of hanging.
pub fn run<R: Send>(ranks: u32, body: impl Fn(&mut Endpoint) -> Result<R> + Sync) -> Vec<R> {
    run_with(ranks, &Settings::default(), body)
}

/// Like [`run`], with `settings`. The `udp` driver runs over loopback, and no daemon is used.
pub fn run_with<R: Send>(
    ranks: u32,
    settings: &Settings,
    body: impl Fn(&mut Endpoint) -> Result<R> + Sync,
) -> Vec<R> {
    let settings = &Settings { daemon: None, ..settings.clone() };
    let plan = Plan::new(
        unisono_drivers::random().expect("the kernel gives random bytes"),
        vec![0; ranks as usize],
    );
    let (ours, theirs): (Vec<_>, Vec<_>) =
        (0..ranks).map(|_| UnixStream::pair().expect("two free descriptors")).unzip();
    let (mailboxes, mail): (Vec<_>, Vec<_>) = (0..ranks).map(|_| mpsc::channel()).unzip();
    let (cards, names) = (Mutex::new(vec![None; ranks as usize]), Mutex::default());
    let agent = Coordinator { plan, cards, names, mailboxes };
    let (failures, first_failure) = mpsc::channel();
    let rank_main = |rank: Rank, socket: UnixStream| {
        let fail = |error| -> ! { panic!("rank {rank} failed: {error}") };
        let mut endpoint = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let joined = job::join(rank, Agent::new(socket.into()), settings);
            body(endpoint.insert(joined.unwrap_or_else(|error| fail(error))))
                .unwrap_or_else(|error| fail(error))
        }));
        // The failure is noted before peers learn of it, so that theirs come second.
        outcome.map_err(|panic| (failures.send(panic), endpoint.take().map(Endpoint::abort))).ok()
    };
    let results: Vec<_> = std::thread::scope(|threads| {
        let (agent, rank_main) = (&agent, &rank_main);
        for ((rank, mut socket), mail) in (0..).map(Rank).zip(&ours).zip(mail) {
            threads.spawn(move || agent.serve(rank, socket));
            threads.spawn(move || {
                mail.iter()
                    .map_while(|bytes| bytes)
                    .try_for_each(|bytes: Vec<u8>| socket.write_all(&bytes))
            });
        }
        let spawn = |(rank, socket)| threads.spawn(move || rank_main(Rank(rank), socket));
        let running: Vec<_> = (0..).zip(theirs).map(spawn).collect();
        running.into_iter().filter_map(|rank| rank.join().ok().flatten()).collect()
    });
    first_failure.try_recv().map_or(results, |panic| resume_unwind(panic))
}

/// Stands in for the launcher and its agent.
struct Coordinator {
    plan: Plan,
    cards: Mutex<Vec<Option<Card>>>,
    names: Mutex<Table>,
    /// For each rank, what is to be written to it. `None` ends its writer.
    mailboxes: Vec<mpsc::Sender<Option<Vec<u8>>>>,
}

impl Coordinator {
    fn tell(&self, ranks: impl IntoIterator<Item = usize>, message: &ToRank) {
        let bytes = control::encode(message);
        // A rank that has left needs no news.
        ranks.into_iter().for_each(|rank| drop(self.mailboxes[rank].send(Some(bytes.clone()))));
    }

    /// Changes the names, and returns how long they can be left alone.
    fn with_names(&self, change: impl FnOnce(&mut Table)) -> Option<Duration> {
        let mut names = self.names.lock().expect("no holder panics");
        change(&mut names);
        for (rank, news) in names.take_mail() {
            self.tell([rank.index()], &ToRank::Names(news));
        }
        names.deadline().map(|due| Duration::from_nanos(due.saturating_sub(now()).max(1)))
    }

    /// Reads from a rank. Whoever waits for a late watcher has a reader, which keeps the time.
    fn read(&self, mut socket: &UnixStream, chunk: &mut [u8]) -> io::Result<usize> {
        loop {
            socket.set_read_timeout(self.with_names(|names| names.tick(now())))?;
            match socket.read(chunk) {
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                outcome => return outcome,
            }
        }
    }

    fn serve(&self, rank: Rank, socket: &UnixStream) {
        let everyone = 0..self.mailboxes.len();
        // Holding it keeps the directory ahead of any later news, for every rank.
        let lock_cards = || self.cards.lock().expect("no holder panics");
        let mut departure = Departure::Died;
        let (mut unread, mut chunk) = (Vec::new(), [0; 512]);
        while let Ok(len @ 1..) = self.read(socket, &mut chunk) {
            unread.extend(&chunk[..len]);
            while let Ok(Some((message, len))) = control::decode(&unread) {
                unread.drain(..len);
                match message {
                    FromRank::Join(_) => {
                        self.tell([rank.index()], &ToRank::Welcome(self.plan.clone()))
                    }
                    FromRank::Card(card) => {
                        let mut cards = lock_cards();
                        cards[rank.index()] = Some(card);
                        if cards.iter().all(Option::is_some) {
                            self.tell(
                                everyone.clone(),
                                &ToRank::Directory(cards.iter().flatten().cloned().collect()),
                            );
                        }
                    }
                    FromRank::Names(message) => {
                        self.with_names(|names| names.hear(rank, message, now()));
                    }
                    FromRank::Goodbye => departure = Departure::Closed,
                    _ => {}
                }
            }
        }
        self.with_names(|names| names.forget(rank, now()));
        let _cards = lock_cards();
        drop(self.mailboxes[rank.index()].send(None));
        self.tell(everyone, &ToRank::Left(rank, departure));
    }
}
