//! The floor between hosts: datagrams with no header, seal, order or retransmission.

use super::work::{Pair, read, write};
use anyhow::{Result, bail};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use unisono::{Driver, Endpoint, Rank, Settings, Tag};
use unisono_drivers::net::{Io, NetLink, Options, Port, Reach};
use unisono_drivers::xdp::{Broker, Lease};
use unisono_drivers::{Link, Nanos, now};
use unisono_uapi::net::NetCard;

const TAG: Tag = Tag(3);
/// The receiver answers after this many datagrams in a row, lest its queue overflow.
const BURST: usize = 64;
const BATCH: usize = 16;
const PATIENCE: Nanos = 3_000_000_000;

/// A link that waits for the endpoint to give up its queue.
pub struct Prepared {
    link: NetLink,
    is_xdp: bool,
    other: Rank,
    /// A connection to the other rank, if the endpoint may use TCP.
    pub stream: Option<TcpStream>,
}

impl Prepared {
    /// Opens a port like the endpoint's own, and trades addresses through the endpoint.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let other = Rank(1 - endpoint.rank().0);
        let namespace = [
            std::fs::read("/proc/sys/kernel/random/boot_id")?,
            std::fs::read_link("/proc/self/ns/net")?.into_os_string().into_encoded_bytes(),
        ]
        .concat();
        endpoint.send(other, TAG, &namespace)?;
        let is_one_host = endpoint.recv_vec::<u8>(other, TAG)?.1 == namespace;
        let settings = Settings::from_environment()?;
        let reach = if is_one_host {
            Reach::Loopback
        } else if settings.interfaces.is_empty() {
            Reach::AllBut(&[])
        } else {
            Reach::Named(&settings.interfaces)
        };
        let is_xdp = endpoint.driver(other)? == Driver::Xdp;
        let port = Port::open(&Options {
            reach,
            ports: settings.ports.clone(),
            has_datagrams: true,
            has_streams: false,
            may_bypass: is_xdp,
            is_for_neighbours: is_one_host,
            is_sealed: false,
            io: Io::Sockets,
        })?;
        endpoint.send(other, TAG, &serde_json::to_vec(port.card())?)?;
        let card: NetCard = serde_json::from_slice(&endpoint.recv_vec(other, TAG)?.1)?;
        let (mut link, listener) = NetLink::new(port, 2)?;
        let address = link.meet(other, &card, is_one_host).map_err(anyhow::Error::msg)?[0].address;
        let stream = match settings.driver {
            Some(Driver::Xdp | Driver::Udp) => None,
            _ if other == Rank(0) => {
                let stream =
                    TcpStream::connect_timeout(&address, Duration::from_nanos(PATIENCE)).ok();
                endpoint.send(other, TAG, &[u8::from(stream.is_some())]).map(|()| stream)?
            }
            _ if endpoint.recv_vec::<u8>(other, TAG)?.1 == [0] => None,
            _ => {
                let listener = TcpListener::from(listener);
                listener.set_nonblocking(false)?;
                Some(listener.accept()?.0)
            }
        };
        Ok(Self { link, is_xdp, other, stream })
    }

    /// Call it once the endpoint is closed.
    pub fn open(self) -> Result<BareLink> {
        let (mut link, mut lease) = (self.link, None);
        if let Some(name) = link.wanted_interface().filter(|_| self.is_xdp) {
            let (held, grant) =
                Broker::default().grant(name, &Default::default(), link.socket())?;
            link.adopt_queue(grant)?;
            lease = Some(held);
        }
        let mut bare = BareLink {
            limit: link.datagram_limit(self.other),
            link,
            other: self.other,
            in_a_row: 0,
            _lease: lease,
        };
        // A datagram that comes before the other side's queue is open waits in its socket.
        bare.put(0, 0, true);
        bare.take(0)?;
        Ok(bare)
    }
}

pub struct BareLink {
    link: NetLink,
    other: Rank,
    limit: usize,
    /// Datagrams in one direction since the last in the other; negative if received.
    in_a_row: isize,
    _lease: Option<Lease>,
}

impl BareLink {
    #[inline(always)]
    fn put(&mut self, len: usize, round: usize, must_flush: bool) {
        self.link.send(self.other, len, |payload| write(payload, round));
        self.in_a_row = self.in_a_row.max(0) + 1;
        if must_flush || (self.in_a_row as usize).is_multiple_of(BATCH) {
            self.link.flush();
        }
    }

    #[inline(always)]
    fn take(&mut self, round: usize) -> Result<()> {
        self.in_a_row = self.in_a_row.min(0) - 1;
        let mut deadline = None;
        loop {
            for _ in 0..1024 {
                if let Some(result) = self.link.recv(|payload| read(payload, round)) {
                    return result;
                }
                std::hint::spin_loop();
            }
            self.link.attend();
            std::thread::yield_now();
            if now() > *deadline.get_or_insert(now() + PATIENCE) {
                bail!("a bare datagram was lost");
            }
        }
    }

    #[inline(always)]
    fn send_pieces(&mut self, size: usize, round: usize, must_flush: bool) -> Result<()> {
        let mut left = size;
        loop {
            if self.in_a_row == BURST as isize {
                self.take(0)?;
            }
            let len = left.min(self.limit);
            left -= len;
            self.put(len, round, must_flush && left == 0);
            if left == 0 {
                return Ok(());
            }
        }
    }
}

impl Pair for BareLink {
    fn is_first(&self) -> bool {
        self.other == Rank(1)
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        self.send_pieces(size, round, true)
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        for _ in 0..if size <= self.limit { 1 } else { size.div_ceil(self.limit) } {
            if self.in_a_row == -(BURST as isize) {
                self.put(0, 0, true);
            }
            self.take(round)?;
        }
        Ok(())
    }

    fn stream(&mut self, size: usize, count: usize) -> Result<()> {
        if self.is_first() {
            (0..count).try_for_each(|round| self.send_pieces(size, round, round + 1 == count))
        } else {
            (0..count).try_for_each(|round| self.recv(size, round))
        }
    }
}
