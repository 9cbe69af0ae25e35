//! Datagrams over TCP, for the hop between a gateway and a machine whose network has nothing else.
//!
//! A conduit is as lossy as any link: it drops what it has no room for, and forgets what it held
//! when its connection ends.

use super::door::Redial;
use super::socket::{self, Role, Watcher};
use crate::Nanos;
use foldhash::HashMap;
use rustix::io::Errno;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::time::SystemTime;
use unisono_uapi::Rank;
use unisono_uapi::control::JobKey;
use unisono_uapi::packet::{HEADER_BYTES, MAX_DATAGRAM, TAG_BYTES};
use unisono_uapi::stream::{HELLO_BYTES, Hello};
use zerocopy::IntoBytes;

const PREFIX_BYTES: usize = size_of::<u16>();
const INCOMING_BYTES: usize = 64 << 10;
/// What waits for a socket that has no room. Further datagrams are dropped.
const MOST_UNSENT_BYTES: usize = 512 << 10;
const LONGEST_PAUSE: Nanos = 250_000_000;
/// Polls between looks at the other conduits, while one is being read.
const POLLS_PER_LOOK: u32 = 8;

/// `hello` with the proof that its sender holds `pass`.
pub fn signed(hello: Hello, pass: &JobKey) -> [u8; HELLO_BYTES] {
    let mut bytes = [0; HELLO_BYTES];
    let (header, tag) = bytes.split_at_mut(HEADER_BYTES);
    header.copy_from_slice(hello.as_bytes());
    tag.copy_from_slice(&blake3::keyed_hash(&pass.0, header).as_bytes()[..TAG_BYTES]);
    bytes
}

/// Whether `bytes` are `hello`, from a holder of `pass`.
pub fn is_signed(bytes: &[u8; HELLO_BYTES], hello: Hello, pass: &JobKey) -> bool {
    // Hashes are compared in constant time.
    blake3::hash(bytes) == blake3::hash(&signed(hello, pass))
}

#[derive(Debug)]
struct Conduit {
    socket: OwnedFd,
    unsent: Vec<u8>,
    is_blocked: bool,
    incoming: Box<[u8]>,
    unread: Range<usize>,
}

/// A conduit that this side keeps up.
#[derive(Debug)]
struct Call {
    address: SocketAddr,
    hello: Hello,
    pass: JobKey,
    redial: Redial,
}

/// Conduits, each under a number of its user's choice.
#[derive(Debug)]
pub struct Conduits {
    watcher: Watcher,
    open: HashMap<u32, Conduit>,
    calls: HashMap<u32, Call>,
    next_call: Nanos,
    unflushed: Vec<u32>,
    ready: VecDeque<(Role, RawFd)>,
    /// The conduit that last brought a datagram, which a poll reads directly.
    warm: Option<u32>,
    polls: u32,
}

impl Conduit {
    /// The next datagram among the bytes already read.
    fn next_read(&self) -> Result<Option<Range<usize>>, Errno> {
        let Some((len, rest)) = self.incoming[self.unread.clone()].split_first_chunk() else {
            return Ok(None);
        };
        let (start, len) =
            (self.unread.start + PREFIX_BYTES, usize::from(u16::from_le_bytes(*len)));
        if len > MAX_DATAGRAM {
            return Err(Errno::MSGSIZE);
        }
        Ok((len <= rest.len()).then_some(start..start + len))
    }

    fn next(&mut self) -> Result<Option<Range<usize>>, Errno> {
        if self.next_read()?.is_none() {
            self.incoming.copy_within(self.unread.clone(), 0);
            let kept = self.unread.len();
            self.unread = 0..kept + socket::recv(&self.socket, &mut self.incoming[kept..])?;
        }
        Ok(self.next_read()?.inspect(|datagram| self.unread.start = datagram.end))
    }
}

impl Conduits {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            watcher: Watcher::new()?,
            open: HashMap::default(),
            calls: HashMap::default(),
            next_call: Nanos::MAX,
            unflushed: Vec::new(),
            ready: VecDeque::new(),
            warm: None,
            polls: 0,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.watcher.descriptor()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Keeps up a conduit to `address` from now on.
    pub fn call(&mut self, number: u32, address: SocketAddr, hello: Hello, pass: &JobKey) {
        if self.calls.get(&number).is_none_or(|call| call.address != address) {
            self.close(number);
            let call = Call { address, hello, pass: pass.clone(), redial: Redial::new(1) };
            self.calls.insert(number, call);
            self.next_call = 0;
            self.attend();
        }
    }

    /// Takes a connection whose hello has been read, in place of any earlier one.
    pub fn adopt(&mut self, number: u32, socket: OwnedFd) {
        self.cut(number);
        let _ = self.add(number, socket, Vec::new());
    }

    pub fn close(&mut self, number: u32) {
        self.calls.remove(&number);
        self.cut(number);
    }

    fn add(&mut self, number: u32, socket: OwnedFd, unsent: Vec<u8>) -> Result<(), Errno> {
        socket::keep_alive(&socket)?;
        self.watcher.add(&socket, Role::Wire(Rank(number)), false)?;
        let incoming = vec![0; INCOMING_BYTES].into();
        self.open
            .insert(number, Conduit { socket, unsent, is_blocked: false, incoming, unread: 0..0 });
        self.write(number);
        Ok(())
    }

    fn cut(&mut self, number: u32) {
        if let Some(conduit) = self.open.remove(&number) {
            self.watcher.close(&conduit.socket);
            self.call_again(number);
        }
        self.warm.take_if(|warm| *warm == number);
    }

    fn call_again(&mut self, number: u32) {
        if let Some(call) = self.calls.get_mut(&number) {
            call.redial.release(0, LONGEST_PAUSE);
            self.next_call = self.next_call.min(call.redial.deadline());
        }
    }

    /// Makes the calls that are due, and has the next poll look at every conduit.
    pub fn attend(&mut self) {
        self.polls = POLLS_PER_LOOK - 1;
        let now = crate::now();
        if now < self.next_call {
            return;
        }
        // A gateway refuses a number that it has seen, also from before the caller restarted.
        let clock = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64);
        let mut due = Vec::new();
        for (&number, call) in &mut self.calls {
            if call.redial.take_due(now).next().is_some() {
                call.hello.number = clock.max(call.hello.number.get() + 1).into();
                due.push((number, call.address, signed(call.hello, &call.pass)));
            }
        }
        self.next_call =
            self.calls.values().map(|it| it.redial.deadline()).fold(Nanos::MAX, Nanos::min);
        for (number, address, hello) in due {
            if socket::dial(address).and_then(|it| self.add(number, it, hello.into())).is_err() {
                self.call_again(number);
            }
        }
    }

    /// Lends `len` bytes for `fill` to write a datagram in, unless it would be dropped.
    #[inline]
    pub fn send(&mut self, number: u32, len: usize, fill: impl FnOnce(&mut [u8])) {
        let conduit = self.open.get_mut(&number);
        let Some(Conduit { unsent, .. }) = conduit.filter(|it| it.unsent.len() < MOST_UNSENT_BYTES)
        else {
            return;
        };
        if unsent.is_empty() {
            self.unflushed.push(number);
        }
        unsent.extend((len as u16).to_le_bytes());
        let start = unsent.len();
        unsent.resize(start + len, 0);
        fill(&mut unsent[start..]);
    }

    #[inline]
    pub fn flush(&mut self) {
        while let Some(number) = self.unflushed.pop() {
            self.write(number);
        }
    }

    fn write(&mut self, number: u32) {
        let conduit = self.open.get_mut(&number);
        let Some(conduit) = conduit.filter(|it| !it.unsent.is_empty()) else { return };
        match socket::send(&conduit.socket, &conduit.unsent) {
            Ok(sent) => _ = conduit.unsent.drain(..sent),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => return self.cut(number),
        }
        if conduit.is_blocked == conduit.unsent.is_empty() {
            conduit.is_blocked ^= true;
            self.watcher.change(&conduit.socket, Role::Wire(Rank(number)), conduit.is_blocked);
        }
    }

    fn take(&mut self, number: u32) -> Option<(u32, Range<usize>)> {
        let datagram = self.open.get_mut(&number)?.next().map_err(|_| self.cut(number)).ok()??;
        self.warm = Some(number);
        Some((number, datagram))
    }

    fn next(&mut self) -> Option<(u32, Range<usize>)> {
        // No descriptor shows what has been read already, so that goes first.
        if let Some(warm) = self.warm.filter(|_| self.has_backlog()) {
            return self.take(warm);
        }
        self.polls = (self.polls + 1) % POLLS_PER_LOOK;
        if self.ready.is_empty() && (self.polls == 0 || self.warm.is_none()) {
            self.watcher.collect(&mut self.ready);
        }
        while let Some((Role::Wire(Rank(number)), _)) = self.ready.pop_front() {
            self.write(number);
            if let Some(found) = self.take(number) {
                return Some(found);
            }
        }
        self.take(self.warm?)
    }

    /// The next datagram, whose origin is unverified, and its conduit.
    #[inline]
    pub fn recv(&mut self) -> Option<(u32, &[u8])> {
        let (number, datagram) = self.next()?;
        Some((number, &self.open.get(&number)?.incoming[datagram]))
    }

    fn has_backlog(&self) -> bool {
        let warm = self.warm.and_then(|warm| self.open.get(&warm));
        warm.is_some_and(|conduit| conduit.next_read() != Ok(None))
    }

    /// The longest sleep that is safe.
    pub fn patience(&self) -> Option<Nanos> {
        let due = if self.has_backlog() { 0 } else { self.next_call };
        (due != Nanos::MAX).then(|| due.saturating_sub(crate::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use zerocopy::FromZeros;

    fn pair() -> (Conduits, TcpListener, TcpStream) {
        let (listener, mut conduits) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Conduits::new().unwrap());
        conduits.call(9, listener.local_addr().unwrap(), Hello::new_zeroed(), &JobKey([0; 32]));
        let far = listener.accept().unwrap().0;
        (conduits, listener, far)
    }

    #[test]
    fn datagrams_come_whole_however_the_stream_is_cut_and_a_false_length_ends_it() {
        let (mut conduits, listener, mut far) = pair();
        let mut rng = fastrand::Rng::with_seed(1);
        let sent: Vec<_> =
            (0..200).map(|it| vec![it; rng.usize(..=MAX_DATAGRAM) >> rng.u32(..12)]).collect();
        let stream = Vec::from_iter(
            sent.iter().flat_map(|it| [&(it.len() as u16).to_le_bytes(), &it[..]].concat()),
        );
        let (mut rest, mut received) = (&stream[..], Vec::new());
        while received.len() < sent.len() {
            far.write_all(rest.split_off(..rng.usize(..5000).min(rest.len())).unwrap()).unwrap();
            received.extend(std::iter::from_fn(|| conduits.recv().map(|(_, it)| it.to_vec())));
        }
        assert!(received == sent);
        far.write_all(&[0xff; 2]).unwrap();
        while !conduits.is_empty() {
            assert!(conduits.recv().is_none());
        }
        std::thread::sleep(std::time::Duration::from_nanos(conduits.patience().unwrap()));
        conduits.attend();
        listener.accept().unwrap().0.read_exact(&mut [0; HELLO_BYTES]).unwrap();
    }

    #[test]
    fn a_conduit_that_is_not_read_drops_what_it_has_no_room_for() {
        let (mut conduits, _listener, _far) = pair();
        for _ in 0..10_000 {
            conduits.send(9, MAX_DATAGRAM, |room| room.fill(1));
            conduits.flush();
        }
        let unsent = conduits.open[&9].unsent.len();
        assert!((MOST_UNSENT_BYTES..MOST_UNSENT_BYTES + 2 * MAX_DATAGRAM).contains(&unsent));
    }
}
