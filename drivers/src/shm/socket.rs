//! The Unix socket beside each ring: it passes memfds, rings the doorbell and tells of death.

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use unisono_uapi::shm::Letter;
use zerocopy::{FromZeros, IntoBytes};

/// What a socket held.
pub enum Mail {
    Nothing,
    Doorbell,
    Letter(Letter, OwnedFd),
    Closed,
    /// The kernel could not give this process the descriptor.
    NoDescriptorLeft,
    Malformed,
}

pub fn send_letter(socket: &OwnedFd, letter: &Letter, file: BorrowedFd<'_>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    let files = [file];
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(letter.as_bytes())], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}

#[cold]
pub fn ring_doorbell(socket: &OwnedFd) {
    // A full socket wakes its reader anyway, and a closed one is noticed by `read_mail`.
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

pub fn read_mail(socket: &OwnedFd) -> Mail {
    let mut letter = Letter::new_zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(letter.as_mut_bytes())];
    let received = match net::recvmsg(socket, into, &mut ancillary, RecvFlags::CMSG_CLOEXEC) {
        Ok(received) => received,
        Err(Errno::AGAIN) => return Mail::Nothing,
        // A peer that closes with doorbells unread resets the connection, once. Its letters are
        // still queued.
        Err(Errno::INTR | Errno::CONNRESET) => return Mail::Doorbell,
        Err(_) => return Mail::Closed,
    };
    let file = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match (received.bytes, file) {
        (0, _) => Mail::Closed,
        (1, _) => Mail::Doorbell,
        (len, Some(file)) if len == size_of::<Letter>() => Mail::Letter(letter, file),
        (_, None) if received.flags.contains(ReturnFlags::CTRUNC) => Mail::NoDescriptorLeft,
        _ => Mail::Malformed,
    }
}

pub fn has_hung_up(socket: &OwnedFd) -> bool {
    let mut set = [PollFd::new(socket, PollFlags::RDHUP)];
    rustix::event::poll(&mut set, Some(&Timespec::default())) != Ok(0)
}
