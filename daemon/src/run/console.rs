//! The launcher's own streams. Each blocks, so each has a thread.

use super::Event;
use crate::channel::Writer;
use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedSender;
use unisono_uapi::Rank;
use unisono_uapi::launch::{Stream, ToAgent};

struct Piece {
    stream: Stream,
    bytes: Vec<u8>,
    /// The rank that wrote it and its agent, unless it is the launcher's own.
    origin: Option<(Rank, Writer)>,
}

/// Standard output and error.
pub struct Printer {
    pieces: mpsc::Sender<Piece>,
    thread: std::thread::JoinHandle<()>,
}

impl Printer {
    pub fn start(events: UnboundedSender<Event>) -> Self {
        let (pieces, queued) = mpsc::channel::<Piece>();
        let thread = std::thread::spawn(move || {
            // For each stream, the rank whose line is unfinished.
            let mut unfinished = [None; 2];
            for Piece { stream, mut bytes, origin } in queued {
                let rank = origin.as_ref().map(|(rank, _)| *rank);
                let ends_open = rank.filter(|_| !bytes.ends_with(b"\n"));
                if std::mem::replace(&mut unfinished[stream as usize], ends_open)
                    .is_some_and(|other| Some(other) != rank)
                {
                    bytes.insert(0, b'\n');
                }
                let written = match stream {
                    Stream::Out => {
                        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
                    }
                    Stream::Err => io::stderr().write_all(&bytes),
                };
                if let Some((_, agent)) = origin {
                    if let Err(error) = written {
                        let _ = events.send(Event::OutputFailed(error));
                    }
                    agent.send(&ToAgent::OutputTaken);
                }
            }
        });
        Self { pieces, thread }
    }

    pub fn print(&self, rank: Rank, stream: Stream, bytes: Vec<u8>, agent: &Writer) {
        let _ = self.pieces.send(Piece { stream, bytes, origin: Some((rank, agent.clone())) });
    }

    /// A line of the launcher's own.
    pub fn say(&self, line: impl std::fmt::Display) {
        let bytes = format!("unisono: {line}\n").into_bytes();
        let _ = self.pieces.send(Piece { stream: Stream::Err, bytes, origin: None });
    }

    /// Waits until all has been written.
    pub async fn finish(self) {
        drop(self.pieces);
        let _ = tokio::task::spawn_blocking(|| self.thread.join()).await;
    }
}

/// Passes standard input to `agent`, a further piece for each signal on the returned channel.
pub fn forward_input(agent: Writer) -> mpsc::Sender<()> {
    let (taken, permits) = mpsc::channel();
    std::thread::spawn(move || {
        // In the background a read of the terminal then fails, where it would have stopped the job.
        let mut set = std::mem::MaybeUninit::uninit();
        // SAFETY: the set is initialised before it is used.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), libc::SIGTTIN);
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
        }
        let mut piece = vec![0; 64 << 10];
        loop {
            let len = match io::stdin().read(&mut piece) {
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EIO | libc::EINTR | libc::EAGAIN)
                    ) =>
                {
                    std::thread::sleep(Duration::from_millis(100));
                    continue;
                }
                result => result.unwrap_or(0),
            };
            agent.send(&ToAgent::Input(piece[..len].to_vec()));
            if len == 0 || permits.recv().is_err() {
                return;
            }
        }
    });
    taken
}
