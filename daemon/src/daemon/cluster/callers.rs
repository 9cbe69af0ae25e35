//! The connections that other daemons dial to this one.

use super::wire::{self, Fault, Opener, Sealer};
use super::{Cluster, HANDSHAKE_PATIENCE, tune};
use crate::node::{ACCEPT_PAUSE, Reason, Refusal, lock};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use unisono_uapi::cluster::{Answer, Question, ToNode};

/// Callers that have yet to prove themselves: from one address, and in all.
const MOST_STRANGERS_EACH: usize = 16;
const MOST_STRANGERS: usize = 512;

/// Counts unproven callers by the references to each address's token.
#[derive(Default)]
pub struct Strangers(HashMap<IpAddr, Arc<()>>);

impl Strangers {
    pub fn admit(&mut self, address: IpAddr) -> Option<Arc<()>> {
        let count = |token: &Arc<()>| Arc::strong_count(token) - 1;
        self.0.retain(|_, token| count(token) > 0);
        let total: usize = self.0.values().map(count).sum();
        let token = self.0.entry(address).or_default();
        (total < MOST_STRANGERS && count(token) < MOST_STRANGERS_EACH).then(|| token.clone())
    }
}

impl Cluster {
    pub(super) async fn accept_from(self: Arc<Self>, listener: TcpListener) {
        let mut strangers = Strangers::default();
        loop {
            let Ok((stream, address)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (cluster, token) = (self.clone(), strangers.admit(address.ip()));
            tokio::spawn(async move {
                if let Err(Fault::Refused(refusal)) = cluster.serve(stream, token).await {
                    cluster.node.refusals.note(format_args!("a caller at {address}"), &refusal);
                }
            });
        }
    }

    async fn greet(
        &self,
        stream: TcpStream,
    ) -> Result<(ToNode, Opener<TcpStream>, Sealer<TcpStream>), Fault> {
        let (mut opener, sealer) = wire::secure(tune(stream)?, &self.key, false).await?;
        Ok((opener.next().await?, opener, sealer))
    }

    async fn serve(
        self: &Arc<Self>,
        stream: TcpStream,
        token: Option<Arc<()>>,
    ) -> Result<(), Fault> {
        let crowded = || Fault::Refused(Reason::Flood.because("too many unproven callers at once"));
        let token = token.ok_or_else(crowded)?;
        let too_slow = |_| Fault::Refused(Reason::Slow.because("it did not finish its handshake"));
        let greeting = tokio::time::timeout(HANDSHAKE_PATIENCE, self.greet(stream));
        let (first, mut opener, mut sealer) = greeting.await.map_err(too_slow)??;
        drop(token);
        let caller = match first {
            ToNode::Hello(caller) if caller.address != self.address => caller,
            ToNode::Onward(address, hops) => {
                return self.pass_on((opener, sealer), address, hops).await;
            }
            _ => return Err(Fault::Refused(Refusal::out_of_turn())),
        };
        let (hang_up, is_superseded) = oneshot::channel();
        let address = caller.address;
        lock(&self.members).on_call(self, caller, hang_up);
        let (answer, mut answers) = mpsc::channel(16);
        let reading = async {
            let (mut surveys, library) = (JoinSet::new(), self.registry.borrow().library.clone());
            loop {
                match opener.next().await? {
                    ToNode::Hello(_) | ToNode::Onward(..) => {
                        return Err(Fault::Refused(Refusal::out_of_turn()));
                    }
                    ToNode::Swim(packet) => lock(&self.members).on_packet(self, &packet),
                    ToNode::Seats(seats) => {
                        self.registry.send_modify(|it| it.learn(address, seats))
                    }
                    ToNode::Ask(number, Question::Seats(job)) => {
                        let seats = self.registry.borrow().own().1.get(&job).cloned();
                        let _ =
                            answer.send((number, Answer::Seats(seats.unwrap_or_default()))).await;
                    }
                    ToNode::Names(news) => library.learn(address, news),
                    ToNode::Ask(number, Question::Name(job, question)) => {
                        let (library, answer) = (library.clone(), answer.clone());
                        surveys.spawn(async move {
                            let _ =
                                answer.send((number, library.answer(&job, question).await)).await;
                        });
                    }
                    // Ranks may be slow to report, which must not hold up the membership's pings.
                    ToNode::Ask(number, Question::Status(viewer)) => {
                        let (node, answer) = (self.node.clone(), answer.clone());
                        surveys.spawn(async move {
                            let status = Answer::Status(node.status(viewer).await);
                            let _ = answer.send((number, status)).await;
                        });
                    }
                }
                while surveys.try_join_next().is_some() {}
            }
        };
        let writing = async {
            while let Some(numbered) = answers.recv().await {
                sealer.send(&numbered).await?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            _ = is_superseded => Ok(()),
            ended = reading => ended,
            ended = writing => ended,
        }
    }
}
