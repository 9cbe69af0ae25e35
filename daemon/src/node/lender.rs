//! Lending AF_XDP sockets: who may have one, on what terms, and a thread for the slow parts.

use super::quota::Charge;
use super::{Client, Reason, Refusal};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{OnceLock, mpsc};
use tokio::sync::oneshot;
use unisono_drivers::xdp::{Broker, Grant, Lease, Options};
use unisono_uapi::net::XdpMode;

/// Who has the say on AF_XDP.
pub enum Terms {
    /// An agent's ranks, which are its own user's.
    Ranks,
    Operator {
        /// The name and number of the group that may have sockets.
        group: Option<(String, u32)>,
        interfaces: BTreeMap<String, Options>,
    },
}

/// What the broker's thread does, in order. So a queue that is given back is free for the next.
type Errand = Box<dyn FnOnce(&mut Broker) + Send>;

/// A request that has been allowed, and that lacks only the rank's UDP socket.
pub struct Request {
    interface: String,
    options: Options,
    charge: Charge,
}

/// A lent queue, which is given back when this is dropped.
pub struct Loan {
    held: Option<(Lease, Charge)>,
    errands: mpsc::Sender<Errand>,
}

pub type Outcome = oneshot::Receiver<io::Result<(Loan, Grant)>>;

impl Terms {
    /// Whether `client` may borrow `what`, which sends on the network in the daemon's name.
    pub fn check_user(&self, client: &Client, what: &str) -> Result<(), Refusal> {
        match self {
            _ if client.is_operator() => Ok(()),
            Self::Operator { group: None, .. } => Err(Reason::Permission.because(format_args!(
                "the daemon lends {what} to root alone: the operator can set xdp-group"
            ))),
            Self::Operator { group: Some((name, gid)), .. } if !client.is_in_group(*gid) => {
                Err(Reason::Permission.because(format_args!(
                    "user {} is not in the group {name}, to which the daemon lends {what}",
                    client.uid
                )))
            }
            _ => Ok(()),
        }
    }

    /// Allows `client` to ask for a queue of `interface`, in `mode` if it has the say.
    pub fn allow(
        &self,
        client: &Client,
        interface: String,
        mode: XdpMode,
        charge: impl FnOnce() -> Result<Charge, Refusal>,
    ) -> Result<Request, Refusal> {
        self.check_user(client, "AF_XDP sockets")?;
        let options = match self {
            Self::Ranks => Options { mode, ..Options::default() },
            Self::Operator { interfaces, .. } => {
                interfaces.get(&interface).cloned().unwrap_or_default()
            }
        };
        Ok(Request { interface, options, charge: charge()? })
    }
}

#[derive(Default)]
pub struct Lender(OnceLock<mpsc::Sender<Errand>>);

impl Lender {
    /// Starts on a grant. If the thread cannot be had, the outcome is cancelled.
    pub fn lend(&self, Request { interface, options, charge }: Request, udp: OwnedFd) -> Outcome {
        let errands = self.0.get_or_init(|| {
            let (errands, inbox) = mpsc::channel::<Errand>();
            let _ = std::thread::Builder::new().name("broker".into()).spawn(move || {
                let mut broker = Broker::default();
                inbox.iter().for_each(|errand| errand(&mut broker));
            });
            errands
        });
        let ((tell, outcome), for_return) = (oneshot::channel(), errands.clone());
        let _ = errands.send(Box::new(move |broker| {
            if !tell.is_closed() {
                let loan = |lease| Loan { held: Some((lease, charge)), errands: for_return };
                let granted = broker.grant(&interface, &options, udp.as_fd());
                let _ = tell.send(granted.map(|(lease, grant)| (loan(lease), grant)));
            }
        }));
        outcome
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let held = self.held.take();
        let _ = self.errands.send(Box::new(|_| drop(held)));
    }
}
