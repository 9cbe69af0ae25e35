//! One data connection: parcels out, whole or in parts, and parcels in.

use super::socket::{self, Role, Watcher};
use crate::Nanos;
use crate::pool::{Filled, Pool};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use unisono_uapi::Rank;
use unisono_uapi::packet::{HEADER_BYTES, TAG_BYTES};
use unisono_uapi::stream::{Header, MAX_BODY};
use zerocopy::FromBytes;

/// The largest parcel, and the header of the next, which is read along with it.
pub const BUFFER_BYTES: usize = 2 * HEADER_BYTES + MAX_BODY + TAG_BYTES;
/// The least that is read before the length is known. The surplus of a short parcel has to be moved.
const FIRST_READ: usize = 4096;

/// A connection that can be used no more.
#[derive(Debug)]
pub struct Cut;

#[derive(Debug)]
pub struct Wire {
    pub socket: OwnedFd,
    /// The index of the address dialled, unless the peer called.
    pub way: Option<usize>,
    pub remote: Option<IpAddr>,
    pub bytes_sent: u64,
    /// The most that the kernel puts in one packet, before segmentation.
    pub packet_bytes: usize,
    /// When it was last given a long parcel.
    pub tried_at: Nanos,
    /// The end of a parcel that the socket had no room for.
    unsent: Vec<u8>,
    incoming: Option<Filled>,
    /// Parcels tend to be as long as the last with a body.
    likely_len: usize,
}

impl Wire {
    pub fn new(peer: Rank, socket: OwnedFd, way: Option<usize>, watcher: &Watcher) -> Self {
        watcher.change(&socket, Role::Wire(peer), false);
        let remote = net::getpeername(&socket).ok().flatten();
        let remote =
            remote.and_then(|it| SocketAddr::try_from(it).ok()).map(|it| it.ip().to_canonical());
        Self {
            packet_bytes: socket::packet_bytes(&socket),
            socket,
            way,
            remote,
            bytes_sent: 0,
            tried_at: 0,
            unsent: Vec::new(),
            incoming: None,
            likely_len: FIRST_READ,
        }
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty()
    }

    #[inline]
    fn send<const N: usize>(&self, parts: [&[u8]; N]) -> Result<usize, Cut> {
        let sent = match parts[..] {
            [whole] => socket::send(&self.socket, whole),
            _ => net::sendmsg(
                &self.socket,
                &parts.map(IoSlice::new),
                &mut Default::default(),
                SendFlags::NOSIGNAL,
            ),
        };
        match sent {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            result => result.map_err(|_| Cut),
        }
    }

    /// Takes a whole parcel, given in parts. The wire must not be blocked.
    #[inline]
    pub fn write<const N: usize>(
        &mut self,
        peer: Rank,
        parts: [&[u8]; N],
        watcher: &Watcher,
    ) -> Result<(), Cut> {
        let (len, mut sent) =
            (parts.iter().map(|part| part.len()).sum::<usize>(), self.send(parts)?);
        self.bytes_sent += len as u64;
        if sent < len {
            for part in parts {
                self.unsent.extend_from_slice(part.get(sent..).unwrap_or_default());
                sent = sent.saturating_sub(part.len());
            }
            watcher.change(&self.socket, Role::Wire(peer), true);
        }
        Ok(())
    }

    /// Tries to unblock the wire.
    pub fn resume(&mut self, peer: Rank, watcher: &Watcher) -> Result<(), Cut> {
        let sent = self.send([&self.unsent])?;
        self.unsent.drain(..sent);
        if self.unsent.is_empty() {
            self.unsent = Vec::new();
            watcher.change(&self.socket, Role::Wire(peer), false);
        }
        Ok(())
    }

    /// The next parcel, still sealed. Unless `may_call`, it must be among the bytes already read.
    #[inline]
    pub fn read(
        &mut self,
        pool: &mut Pool,
        trailer: usize,
        may_call: bool,
    ) -> Result<Option<(Header, Filled)>, Cut> {
        let mut incoming =
            self.incoming.take().unwrap_or_else(|| Filled { bytes: pool.take(), len: 0 });
        let mut may_call = may_call;
        loop {
            let header =
                Header::read_from_prefix(&incoming.bytes[..incoming.len]).ok().map(|it| it.0);
            let body = header.map(|header| header.len.get() as usize);
            if body.is_some_and(|body| body > MAX_BODY) {
                return Err(Cut);
            }
            let total = body.map(|body| HEADER_BYTES + body + trailer);
            if let Some((header, total)) =
                header.zip(total).filter(|(_, total)| *total <= incoming.len)
            {
                if body != Some(0) {
                    self.likely_len = FIRST_READ.max(total + HEADER_BYTES);
                }
                if total < incoming.len {
                    let (mut bytes, len) = (pool.take(), incoming.len - total);
                    bytes[..len].copy_from_slice(&incoming.bytes[total..incoming.len]);
                    self.incoming = Some(Filled { bytes, len });
                }
                return Ok(Some((header, Filled { len: total, ..incoming })));
            }
            if !may_call {
                break;
            }
            let room = &mut incoming.bytes
                [incoming.len..total.map_or(self.likely_len, |it| it + HEADER_BYTES)];
            let len = socket::recv(&self.socket, room).map_err(|_| Cut)?;
            may_call = len == room.len();
            incoming.len += len;
        }
        if incoming.len == 0 {
            pool.give(incoming.bytes);
        } else {
            self.incoming = Some(incoming);
        }
        Ok(None)
    }

    /// Whether bytes have been read that belong to no parcel returned.
    #[inline]
    pub fn has_surplus(&self) -> bool {
        self.incoming.is_some()
    }
}
