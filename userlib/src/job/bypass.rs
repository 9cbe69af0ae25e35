//! Getting an AF_XDP queue, losing it, and getting it again. Without one, datagrams go by UDP.

use crate::line::Line;
use crate::{Driver, Settings};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::net::NetLink;
use unisono_drivers::xdp::{self, Grant};
use unisono_uapi::control::{self, Card, FromRank, ToRank};

/// Who lends a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lender {
    Daemon,
    Agent,
}

#[derive(Debug)]
enum State {
    /// The rank has no use for one, by its settings, as it has RDMA, or as its peers are all near.
    Unwanted,
    /// It cannot have one, ever.
    Impossible(String),
    /// There has been nobody to ask, or nothing to ask for.
    Unasked(String),
    Asking(Lender),
    Refused(String),
    Borrowed(Lender),
    /// By the process's own privilege.
    Taken(#[expect(dead_code, reason = "it is held to be dropped")] xdp::Lease),
}

#[derive(Debug)]
pub struct Bypass {
    state: State,
    options: xdp::Options,
}

const ELSEWHERE: &str = "the routes to the other hosts leave by another interface";

fn link(lanes: &mut Lanes) -> Option<&mut NetLink> {
    lanes.net_mut().map(|net| net.link_mut())
}

/// What was asked of the queue's interface, and that it could not do.
pub fn shortfalls(lanes: &Lanes) -> Vec<String> {
    let terms = lanes.net().and_then(|net| net.datagrams().link().queue_terms());
    terms.map_or(Vec::new(), |terms| {
        terms.shortfalls.iter().map(|it| format!("{}: {it}", terms.interface)).collect()
    })
}

impl Bypass {
    pub fn new(card: &Card, settings: &Settings) -> Self {
        let may_bypass =
            card.net.as_ref().filter(|net| net.rdma_ports.is_empty()).map(|net| net.may_bypass);
        let state = match may_bypass.filter(|_| matches!(settings.driver, None | Some(Driver::Xdp)))
        {
            None => State::Unwanted,
            Some(true) => State::Unasked(ELSEWHERE.into()),
            Some(false) => {
                let cause = xdp::probe().err().map(|error| format!("{error}; "));
                let cause = cause.unwrap_or_default();
                State::Impossible(format!("{cause}no `unisono daemon` is there to lend one"))
            }
        };
        Self { state, options: settings.xdp_options() }
    }

    /// Why a rank that could use a queue has none.
    pub fn lack(&self) -> Option<&str> {
        match &self.state {
            State::Impossible(why) | State::Unasked(why) | State::Refused(why) => Some(why),
            State::Asking(Lender::Daemon) => Some("the daemon has not answered"),
            State::Asking(Lender::Agent) => Some("the agent has not answered"),
            State::Unwanted | State::Borrowed(_) | State::Taken(_) => None,
        }
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking(_))
    }

    /// Asks for a queue, unless it has one or has had an answer.
    pub fn ask(&mut self, lender: Lender, line: &mut Line, lanes: &mut Lanes) {
        if let State::Unasked(_) = self.state
            && let Some(interface) = link(lanes).and_then(|link| link.wanted_interface())
        {
            line.send(&FromRank::WantQueue(interface.into(), self.options.mode));
            self.state = State::Asking(lender);
        }
    }

    /// Takes a queue with no lender, unless it has one or has had an answer.
    pub fn take(&mut self, lanes: &mut Lanes) {
        if let State::Unasked(_) = self.state
            && let Some(link) = link(lanes)
            && let Some(interface) = link.wanted_interface()
        {
            let granted = xdp::Broker::default().grant(interface, &self.options, link.socket());
            self.state = (granted
                .and_then(|(lease, grant)| link.adopt_queue(grant).map(|()| lease)))
            .map_or_else(|error| State::Refused(error.to_string()), State::Taken);
        }
    }

    /// Takes a lender's part in the exchange. Returns whether that was its last word.
    pub fn hear(&mut self, message: ToRank, line: &mut Line, lanes: &mut Lanes) -> bool {
        let (State::Asking(lender), Some(link)) = (&self.state, link(lanes)) else { return false };
        self.state = match message {
            ToRank::AskSocket => match link.socket().try_clone_to_owned() {
                Ok(socket) => {
                    line.send_encoded(control::encode(&FromRank::Socket), vec![socket]);
                    return false;
                }
                Err(error) => State::Refused(error.to_string()),
            },
            ToRank::Queue(terms) => match <[_; 2]>::try_from(line.take_files()) {
                Ok([socket, frames]) => match link.adopt_queue(Grant { socket, frames, terms }) {
                    Ok(()) => State::Borrowed(*lender),
                    Err(error) => State::Refused(error.to_string()),
                },
                Err(_) => State::Refused("no file descriptor is left: raise `ulimit -n`".into()),
            },
            ToRank::NoQueue(why) => State::Refused(why),
            _ => return false,
        };
        true
    }

    /// The daemon is gone, and its XDP program with it.
    pub fn lose_daemon(&mut self, why: &str, lanes: &mut Lanes) {
        if let State::Asking(Lender::Daemon) | State::Borrowed(Lender::Daemon) = self.state {
            link(lanes).into_iter().for_each(NetLink::drop_queue);
            self.state = State::Unasked(why.into());
        }
    }

    /// A daemon has come, which may give what was refused before.
    pub fn reconsider(&mut self) {
        if let State::Refused(why) = &mut self.state {
            self.state = State::Unasked(std::mem::take(why));
        }
    }
}
