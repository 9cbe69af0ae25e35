//! A rank's standard streams: its output in whole lines, and rank 0's input.

use crate::channel::Writer;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, mpsc};
use unisono_uapi::Rank;
use unisono_uapi::launch::{FromAgent, Stream};

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;
/// Where a person watches, an unfinished line is shown after this long, as it may be a prompt.
const PROMPT_DELAY: Duration = Duration::from_millis(100);

/// Where output goes, and the launcher's permits for it.
#[derive(Clone)]
pub struct Outlet {
    pub launcher: Writer,
    pub window: Arc<Semaphore>,
}

pub async fn forward_output(
    pipe: OwnedFd,
    rank: Rank,
    stream: Stream,
    is_watched: bool,
    outlet: Outlet,
) -> io::Result<()> {
    let mut pipe = pipe::Receiver::from_owned_fd(pipe)?;
    let mut held = Vec::new();
    let mut is_open = true;
    while is_open {
        let before = held.len();
        held.reserve(16 << 10);
        let ready = tokio::select! {
            len = pipe.read_buf(&mut held) => {
                is_open = len? > 0;
                let last_end = held[before..].iter().rposition(|&byte| byte == b'\n');
                let all_or_nothing = if !is_open || held.len() > LONGEST_LINE { held.len() } else { 0 };
                last_end.map_or(all_or_nothing, |at| before + at + 1)
            }
            () = tokio::time::sleep(PROMPT_DELAY), if is_watched && before > 0 => before,
        };
        if ready > 0 {
            outlet.window.acquire().await.map_err(io::Error::other)?.forget();
            outlet.launcher.send(&FromAgent::Output(rank, stream, held.drain(..ready).collect()));
        }
    }
    Ok(())
}

/// Ends at an empty piece, or when rank 0 stops reading. The launcher then reads no more.
pub async fn forward_input(
    pipe: OwnedFd,
    mut pieces: mpsc::UnboundedReceiver<Vec<u8>>,
    launcher: Writer,
) -> io::Result<()> {
    let mut pipe = pipe::Sender::from_owned_fd(pipe)?;
    while let Some(piece) = pieces.recv().await.filter(|piece| !piece.is_empty()) {
        pipe.write_all(&piece).await?;
        launcher.send(&FromAgent::InputTaken);
    }
    Ok(())
}
