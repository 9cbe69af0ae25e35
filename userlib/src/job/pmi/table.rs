//! A connection to the launcher's table, which here holds control messages of any length.

use rustix::io::{Errno, FdFlags};
use rustix::net::{self, SendFlags, SocketType};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use unisono_uapi::control;
use unisono_uapi::pmi::{MAX_REPLY_BYTES, Request, VALUE_BYTES};

pub struct Table {
    socket: BufReader<UnixStream>,
    name: String,
}

impl Table {
    /// Opens the table behind the descriptor that the launcher left to this process.
    pub fn open(descriptor: RawFd) -> io::Result<Self> {
        // SAFETY: used for these few system calls only, which fail if the number is not open.
        let inherited = unsafe { BorrowedFd::borrow_raw(descriptor) };
        if net::sockopt::socket_type(inherited) != Ok(SocketType::STREAM) {
            return Err(io::Error::other(format!(
                "descriptor {descriptor} (PMI_FD) is not its socket: a wrapper must leave that open"
            )));
        }
        // A program that this rank starts must not speak in its name.
        rustix::io::fcntl_setfd(inherited, FdFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(inherited, false)?;
        let socket = BufReader::new(inherited.try_clone_to_owned()?.into());
        let mut table = Self { socket, name: String::new() };
        ask(&mut table.socket, Request::Init)?;
        table.name = String::from_utf8_lossy(&ask(&mut table.socket, Request::TableName)?).into();
        Ok(table)
    }

    pub fn put(&mut self, name: &str, message: &impl Serialize) -> io::Result<()> {
        for (index, value) in control::encode(message).chunks(VALUE_BYTES).enumerate() {
            let key = &key(name, index);
            ask(&mut self.socket, Request::Put { table: &self.name, key, value })?;
        }
        Ok(())
    }

    pub fn get<M: DeserializeOwned>(&mut self, name: &str) -> io::Result<M> {
        let mut bytes = Vec::new();
        loop {
            let key = &key(name, bytes.len() / VALUE_BYTES);
            let value = ask(&mut self.socket, Request::Get { table: &self.name, key })?;
            bytes.extend(&value);
            match control::decode(&bytes).map_err(io::Error::other)? {
                Some((message, _)) => return Ok(message),
                None if value.len() == VALUE_BYTES => {}
                None => return Err(io::Error::other(format!("the value of {key} is cut short"))),
            }
        }
    }

    pub fn barrier(&mut self) -> io::Result<()> {
        ask(&mut self.socket, Request::Barrier).map(drop)
    }

    pub fn finalize(mut self) {
        // The process is ending, and has nothing to do about a failure.
        let _ = ask(&mut self.socket, Request::Finalize);
    }
}

fn key(name: &str, index: usize) -> String {
    format!("unisono-{name}-{index}")
}

fn ask(socket: &mut BufReader<UnixStream>, request: Request) -> io::Result<Vec<u8>> {
    let line = format!("{request}\n");
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match net::send(socket.get_ref(), rest, SendFlags::NOSIGNAL) {
            Ok(sent) => rest = &rest[sent..],
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let mut reply = Vec::new();
    socket.take(MAX_REPLY_BYTES as u64).read_until(b'\n', &mut reply)?;
    match reply.last() {
        Some(b'\n') => request.read_reply(&reply).map_err(io::Error::other),
        Some(_) => Err(io::Error::other("its answer has no end")),
        None => Err(io::Error::other("it has closed the connection")),
    }
}
