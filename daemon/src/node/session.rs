//! One client's conversation with the node, from its first message to its last.

use super::census::Inquiry;
use super::client::take_descriptors;
use super::connection::{Event, PATIENCE};
use super::lender::{Loan, Outcome, Request};
use super::quota::Bucket;
use super::{Client, Connection, Member, Node, Reason, Refusal, Roster};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;
use unisono_drivers::xdp::Grant;
use unisono_uapi::control::{self, Departure, FromRank, ToRank};
use unisono_uapi::status::{RankStatus, Report};

/// Messages that a rank may send unasked, but for those about names: at once, and then each second.
const MESSAGE_RATE: (u32, u32) = (100, 20);

/// Those who wait for a rank's report. It is asked once for all of them.
#[derive(Default)]
struct Inquiries {
    waiting: Vec<Inquiry>,
    is_asked: bool,
}

impl Inquiries {
    fn add(&mut self, inquiry: Inquiry, connection: &mut Connection) {
        self.waiting.retain(|earlier| !earlier.is_closed());
        self.waiting.push(inquiry);
        if !std::mem::replace(&mut self.is_asked, true) {
            connection.line().send(&ToRank::AskReport);
        }
    }

    fn answer(&mut self, report: &Report) {
        std::mem::take(self).waiting.into_iter().for_each(|it| drop(it.send(report.clone())));
    }
}

/// Where a rank stands with AF_XDP. It has one queue at most.
enum Borrowing {
    Nothing,
    Allowed(Request),
    Pending(Outcome),
    Lent(#[expect(dead_code, reason = "it is held to be dropped")] Loan),
}

impl Borrowing {
    /// Waits for a pending grant, and passes it on. Cancelling it loses nothing.
    async fn conclude(&mut self) -> (ToRank, Vec<OwnedFd>) {
        let Self::Pending(outcome) = self else { return std::future::pending().await };
        let answer;
        (*self, answer) = match outcome.await {
            Ok(Ok((loan, Grant { socket, frames, terms }))) => {
                (Self::Lent(loan), (ToRank::Queue(terms), vec![socket, frames]))
            }
            Ok(Err(error)) => (Self::Nothing, (ToRank::NoQueue(error.to_string()), Vec::new())),
            Err(_) => (Self::Nothing, (ToRank::NoQueue("no thread is left".into()), Vec::new())),
        };
        answer
    }
}

impl Node {
    pub(super) async fn converse(
        &self,
        roster: &Arc<impl Roster>,
        client: &Client,
        connection: &mut Connection,
    ) -> Result<(), Refusal> {
        let first = match tokio::time::timeout(PATIENCE, connection.next()).await {
            Ok(first) => first,
            // An agent's ranks may be in a debugger, and can harm nobody but their own user.
            Err(_) if !self.policy.serves_all_users => connection.next().await,
            Err(_) => Err(Reason::Slow.because(format!("it made no request within {PATIENCE:?}"))),
        };
        let first = first?;
        let turn = match first {
            Event::Message(FromRank::AskStatus | FromRank::Apply(_)) => {
                Some(self.accounts.await_turn(client.uid).await)
            }
            _ => None,
        };
        match first {
            Event::Message(FromRank::AskStatus) => {
                let viewer = (!client.is_operator()).then_some(client.uid);
                let (own, others) = tokio::join!(self.status(viewer), roster.other_nodes(viewer));
                connection.line().send(&ToRank::Status([vec![own], others].concat()));
                connection.drain().await
            }
            Event::Message(_) if !client.is_on_this_host => Err(Reason::Permission.because(
                "the process is in another network namespace, which needs a daemon of its own",
            )),
            Event::Message(FromRank::WantModule(wish)) => {
                self.host_module(wish, client, connection).await
            }
            Event::Message(request) => {
                let mut member = roster.admit(client, request, connection).await?;
                drop(turn);
                let ended = self.attend(&mut member, client, connection).await;
                member.leave(*ended.as_ref().unwrap_or(&Departure::Died));
                ended.map(drop)
            }
            Event::Flushed | Event::HungUp => Ok(()),
        }
    }

    /// Serves a rank until it leaves.
    async fn attend(
        &self,
        member: &mut impl Member,
        client: &Client,
        connection: &mut Connection,
    ) -> Result<Departure, Refusal> {
        let (place, name) = member.place();
        let (uid, pid) = (client.uid, client.pid);
        let mut entry = self.census.enter(RankStatus { place, name, uid, pid, report: None });
        let mut inquiries = Inquiries::default();
        let mut borrowing = Borrowing::Nothing;
        let mut allowance = Bucket::new(MESSAGE_RATE, Instant::now());
        loop {
            // News for a rank that does not read stays with its job, and takes no room here.
            let is_reading = connection.line().is_flushed();
            let event = tokio::select! {
                event = connection.next() => event?,
                news = member.news(), if is_reading => {
                    connection.line().send_encoded(news?, Vec::new());
                    continue;
                }
                (answer, files) = borrowing.conclude() => {
                    connection.line().send_encoded(control::encode(&answer), files);
                    continue;
                }
                Some(inquiry) = entry.inquiries.recv() => {
                    inquiries.add(inquiry, connection);
                    continue;
                }
            };
            match event {
                Event::Flushed => {}
                Event::HungUp => return Ok(Departure::Died),
                Event::Message(FromRank::Goodbye) => return Ok(Departure::Closed),
                Event::Message(FromRank::Report(report)) if inquiries.is_asked => {
                    inquiries.answer(&report)
                }
                // A program may make names and processes as fast as it likes. Their number has a limit.
                Event::Message(
                    message @ (FromRank::Names(_) | FromRank::Spawn(..) | FromRank::Met(_)),
                ) => member.hear(message).await?,
                Event::Message(_) if !allowance.take(Instant::now()) => {
                    return Err(Reason::Flood.because(format_args!(
                        "it sent more than {} messages a second",
                        MESSAGE_RATE.1
                    )));
                }
                Event::Message(message @ (FromRank::WantQueue(..) | FromRank::Socket)) => {
                    // Or else a rank that never reads could pile up answers.
                    connection.drain().await?;
                    borrowing = self.lend(borrowing, message, client, connection)?;
                }
                Event::Message(message) => member.hear(message).await?,
            }
        }
    }

    /// Takes a step towards lending a queue.
    fn lend(
        &self,
        borrowing: Borrowing,
        message: FromRank,
        client: &Client,
        connection: &mut Connection,
    ) -> Result<Borrowing, Refusal> {
        let line = connection.line();
        match (borrowing, message, line.take_files().pop()) {
            (Borrowing::Nothing, FromRank::WantQueue(interface, mode), None) => {
                let charge = || self.accounts.charge_queue(client.uid);
                match self.policy.xdp.allow(client, interface, mode, charge) {
                    Ok(request) => {
                        take_descriptors(&*line, true);
                        line.send(&ToRank::AskSocket);
                        Ok(Borrowing::Allowed(request))
                    }
                    Err(refusal) => {
                        self.refusals.note(format_args!("a queue to {client}"), &refusal);
                        line.send(&ToRank::NoQueue(refusal.text));
                        Ok(Borrowing::Nothing)
                    }
                }
            }
            (Borrowing::Allowed(request), FromRank::Socket, Some(udp)) => {
                Ok(Borrowing::Pending(self.lender.lend(request, udp)))
            }
            _ => Err(Refusal::out_of_turn()),
        }
    }
}
