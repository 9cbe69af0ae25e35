//! io_uring as a doorbell: a spinning thread learns of a socket's data from a word in memory.
//!
//! The ring defers all its work until its thread asks for it. So it never interrupts the program,
//! and another thread that takes the endpoint over can use plain calls on the same sockets.

use crate::Doing;
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU16, Ordering};

/// `IORING_ENTER_GETEVENTS`, which runs the deferred work.
const GET_EVENTS: u32 = 1;
/// Polls after which a thread counts as the one that spins, and gets a ring. A program that only
/// passes through the library never pays for one.
const POLLS_BEFORE_RING: u32 = 2048;
const BUFFERS: u16 = 16;
/// The size of `struct io_uring_recvmsg_out`, which opens each buffer.
const PREFIX_BYTES: usize = 16;

fn new_ring() -> io::Result<IoUring> {
    IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .setup_cqsize(2 * u32::from(BUFFERS))
        .build(1)
}

/// Why this process cannot use io_uring, if so.
pub fn probe() -> io::Result<()> {
    new_ring().map(drop).doing("setting up an io_uring (Linux 6.1 or later)")
}

/// What a look at a ring found.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Sign<T> {
    Quiet,
    Rung(T),
    /// This thread has no ring, and must ask the socket itself.
    Unknown,
}

/// One multishot request, kept going in a ring of the thread that polls it most.
struct Multishot {
    ring: Option<IoUring>,
    is_submitted: bool,
    /// Polls in a row without a ring of this thread's, or `None` if there is never to be one.
    polls_without: Option<u32>,
}

impl Multishot {
    fn new(is_allowed: bool) -> Self {
        Self { ring: None, is_submitted: false, polls_without: is_allowed.then_some(0) }
    }

    /// The next completion. `request` readies a ring, which may be new, and makes its request.
    #[inline]
    fn next(
        &mut self,
        request: impl FnMut(&IoUring, bool) -> io::Result<squeue::Entry>,
    ) -> Sign<cqueue::Entry> {
        let Some(ring) = &mut self.ring else { return self.do_without(request) };
        if self.is_submitted && !ring.submission().taskrun() && ring.completion().is_empty() {
            return Sign::Quiet;
        }
        self.collect(request)
    }

    #[inline(never)]
    fn collect(
        &mut self,
        mut request: impl FnMut(&IoUring, bool) -> io::Result<squeue::Entry>,
    ) -> Sign<cqueue::Entry> {
        let Some(ring) = &mut self.ring else { return Sign::Unknown };
        if ring.completion().is_empty() {
            if !self.is_submitted
                && ring.submission().is_empty()
                && let Ok(entry) = request(ring, false)
            {
                // SAFETY: the request's memory outlives the ring, and the queue is empty.
                let _ = unsafe { ring.submission().push(&entry) };
            }
            let count = ring.submission().len() as u32;
            // SAFETY: the call passes no argument.
            if unsafe { ring.submitter().enter::<()>(count, 0, GET_EVENTS, None) }.is_err() {
                // The ring is another thread's.
                return self.do_without(request);
            }
            (self.is_submitted, self.polls_without) = (true, Some(0));
        }
        let Some(entry) = ring.completion().next() else { return Sign::Quiet };
        self.is_submitted = cqueue::more(entry.flags());
        Sign::Rung(entry)
    }

    #[inline(never)]
    fn do_without(
        &mut self,
        mut request: impl FnMut(&IoUring, bool) -> io::Result<squeue::Entry>,
    ) -> Sign<cqueue::Entry> {
        self.polls_without = self.polls_without.map(|polls| polls + 1);
        if self.polls_without >= Some(POLLS_BEFORE_RING) {
            (self.ring, self.is_submitted) = (None, false);
            self.ring = new_ring().ok().filter(|ring| request(ring, true).is_ok());
            self.polls_without = self.ring.is_some().then_some(0);
        }
        Sign::Unknown
    }

    fn has_completions(&mut self) -> bool {
        self.ring.as_mut().is_some_and(|ring| !ring.completion().is_empty())
    }
}

impl std::fmt::Debug for Multishot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Multishot").field("has_ring", &self.ring.is_some()).finish()
    }
}

/// Rings when a descriptor has turned readable.
#[derive(Debug)]
pub(crate) struct Bell(Multishot);

impl Bell {
    pub fn new(is_allowed: bool) -> Self {
        Self(Multishot::new(is_allowed))
    }

    /// `descriptor` must be the same at each call.
    #[inline]
    pub fn look(&mut self, descriptor: RawFd) -> Sign<()> {
        let poll = || opcode::PollAdd::new(types::Fd(descriptor), libc::POLLIN as u32).multi(true);
        match self.0.next(|_, _| Ok(poll().build())) {
            Sign::Quiet => Sign::Quiet,
            Sign::Rung(_) => Sign::Rung(()),
            Sign::Unknown => Sign::Unknown,
        }
    }
}

/// What the kernel reads and writes for a [`Receiver`].
struct Buffers {
    entries: memmap2::MmapMut,
    bytes: Box<[u8]>,
    tail: u16,
    /// Says how much room a datagram's name and control data get.
    layout: Box<libc::msghdr>,
}

// SAFETY: the pointers in `layout` are null.
unsafe impl Send for Buffers {}

impl Buffers {
    fn place(&self, id: u16) -> std::ops::Range<usize> {
        let each = self.bytes.len() / usize::from(BUFFERS);
        usize::from(id) * each..usize::from(id + 1) * each
    }

    fn offer(&mut self, id: u16) {
        let place = self.place(id);
        let entries = self.entries.as_mut_ptr().cast::<types::BufRingEntry>();
        // SAFETY: the mapping holds the entries, and the kernel has left this one.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % BUFFERS)) };
        entry.set_addr(self.bytes[place.clone()].as_mut_ptr().expose_provenance() as u64);
        entry.set_len(place.len() as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail lies in the first entry. Pairs with the kernel's acquiring load.
        unsafe { AtomicU16::from_ptr(types::BufRingEntry::tail(entries).cast_mut()) }
            .store(self.tail, Ordering::Release);
    }
}

/// Receives a socket's datagrams into a buffer ring, by multishot.
pub(crate) struct Receiver {
    /// First, so that the ring goes before its buffers.
    multishot: Multishot,
    buffers: Buffers,
    /// The buffer of the datagram last returned.
    lent: Option<u16>,
}

impl Receiver {
    /// For datagrams of up to `limit` bytes, with `control` bytes of control data.
    pub fn new(limit: usize, control: usize) -> io::Result<Self> {
        // SAFETY: zeros are a valid `msghdr`.
        let mut layout: Box<libc::msghdr> = Box::new(unsafe { std::mem::zeroed() });
        layout.msg_namelen = size_of::<libc::sockaddr_in6>().next_multiple_of(8) as _;
        layout.msg_controllen = control as _;
        let each =
            (PREFIX_BYTES + layout.msg_namelen as usize + control + limit).next_multiple_of(64);
        let buffers = Buffers {
            entries: memmap2::MmapMut::map_anon(
                usize::from(BUFFERS) * size_of::<types::BufRingEntry>(),
            )?,
            bytes: vec![0; usize::from(BUFFERS) * each].into(),
            tail: 0,
            layout,
        };
        Ok(Self { multishot: Multishot::new(true), buffers, lent: None })
    }

    /// Takes the next datagram, for [`received`](Self::received). `socket` must stay the same.
    #[inline]
    pub fn look(&mut self, socket: RawFd) -> Sign<()> {
        let buffers = &mut self.buffers;
        if let Some(id) = self.lent.take() {
            buffers.offer(id);
        }
        let request = |ring: &IoUring, is_new| {
            if is_new {
                buffers.tail = 0;
                (0..BUFFERS).for_each(|id| buffers.offer(id));
                let address = buffers.entries.as_ptr().expose_provenance() as u64;
                // SAFETY: the buffers outlive the ring.
                unsafe { ring.submitter().register_buf_ring_with_flags(address, BUFFERS, 0, 0) }?;
            }
            Ok(opcode::RecvMsgMulti::new(types::Fd(socket), &raw const *buffers.layout, 0).build())
        };
        match self.multishot.next(request) {
            Sign::Rung(entry) => {
                self.lent = cqueue::buffer_select(entry.flags());
                // With no buffer the request has ended, and the datagram is still in the socket.
                self.lent.map_or(Sign::Unknown, |_| Sign::Rung(()))
            }
            Sign::Quiet => Sign::Quiet,
            Sign::Unknown => Sign::Unknown,
        }
    }

    /// The datagram last taken.
    #[inline]
    pub fn received(&self) -> Option<types::RecvMsgOut<'_>> {
        let bytes = &self.buffers.bytes[self.buffers.place(self.lent?)];
        types::RecvMsgOut::parse(bytes, &self.buffers.layout).ok()
    }

    /// The payload of the datagram last taken.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        let Some(id) = self.lent else { return &[] };
        let layout = &self.buffers.layout;
        let before = PREFIX_BYTES + layout.msg_namelen as usize + layout.msg_controllen;
        &self.buffers.bytes[self.buffers.place(id)][before..]
    }

    /// Whether datagrams have left the socket that [`look`](Self::look) has yet to take.
    pub fn has_backlog(&mut self) -> bool {
        self.multishot.has_completions()
    }
}

impl std::fmt::Debug for Receiver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.multishot.fmt(f)
    }
}
