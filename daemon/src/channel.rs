//! Control messages over a byte stream.

use serde::{Serialize, de::DeserializeOwned};
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use unisono_uapi::control;

/// The reading end.
pub struct Reader<R> {
    stream: R,
    unread: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, unread: Vec::new() }
    }

    /// The bytes that have come of the next message.
    pub fn unread_len(&self) -> usize {
        self.unread.len()
    }

    /// The next message, or `None` at the end of the stream. Cancelling it loses nothing.
    pub async fn next<M: DeserializeOwned>(&mut self) -> io::Result<Option<M>> {
        loop {
            if let Some((message, len)) = control::decode(&self.unread).map_err(io::Error::other)? {
                self.unread.drain(..len);
                return Ok(Some(message));
            }
            self.unread.reserve(4096);
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Ok(None);
            }
        }
    }
}

/// The writing end. It queues, so that a stopped reader holds nobody else up.
#[derive(Clone)]
pub struct Writer(mpsc::UnboundedSender<Vec<u8>>);

impl Writer {
    /// Also returns the task that writes, which ends once every clone is dropped and all is written.
    pub fn new(
        mut stream: impl AsyncWrite + Unpin + Send + 'static,
    ) -> (Self, JoinHandle<io::Result<()>>) {
        let (queue, mut queued) = mpsc::unbounded_channel::<Vec<u8>>();
        let task = tokio::spawn(async move {
            let mut batch = Vec::new();
            while queued.recv_many(&mut batch, 1024).await > 0 {
                stream.write_all(&std::mem::take(&mut batch).concat()).await?;
                stream.flush().await?;
            }
            Ok(())
        });
        (Self(queue), task)
    }

    pub fn send(&self, message: &impl Serialize) {
        self.send_bytes(control::encode(message));
    }

    /// A broken stream is noticed at its reading end.
    pub fn send_bytes(&self, bytes: Vec<u8>) {
        let _ = self.0.send(bytes);
    }
}
