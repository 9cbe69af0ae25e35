//! The floor of the TCP lane: one polled connection, straight between the program's buffers.

use super::work::{Pair, read, write};
use anyhow::{Result, ensure};
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

pub struct BareTcp {
    stream: TcpStream,
    is_first: bool,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

/// Repeats `step`, which is told how many bytes are done, until `len` are.
fn move_all(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => {
                let moved = result?;
                ensure!(moved > 0, "the bare connection closed");
                done += moved;
            }
        }
    }
    Ok(())
}

impl BareTcp {
    pub fn new(stream: TcpStream, is_first: bool, largest: usize) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            is_first,
            outgoing: vec![1; largest + 1],
            incoming: vec![1; largest + 1],
        })
    }
}

/// An empty message is one byte.
impl Pair for BareTcp {
    fn is_first(&self) -> bool {
        self.is_first
    }

    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        let payload = &mut self.outgoing[..size.max(1)];
        write(payload, round);
        move_all(payload.len(), |done| self.stream.write(&payload[done..]))
    }

    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        let payload = &mut self.incoming[..size.max(1)];
        move_all(payload.len(), |done| self.stream.read(&mut payload[done..]))?;
        read(payload, round)
    }
}
