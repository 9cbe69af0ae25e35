//! A sealed connection between two daemons, as [`unisono_uapi::cluster`] lays it out.
//!
//! Both sides draw fresh keys and count their records, so nothing recorded can be played again.

use crate::daemon::key::ClusterKey;
use crate::node::{Reason, Refusal};
use serde::{Serialize, de::DeserializeOwned};
use snow::{HandshakeState, StatelessTransportState};
use std::io;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::cluster::NOISE;
use unisono_uapi::control::{self, DecodeError};

const TAG_BYTES: usize = 16;
const MOST_PLAIN_BYTES: usize = u16::MAX as usize - TAG_BYTES;
/// An ephemeral public key and a tag.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

/// Why a connection ended.
#[derive(Debug)]
pub enum Fault {
    /// It broke or was closed. What that means for the node is for the membership to say.
    Broken,
    /// The other side is at fault.
    Refused(Refusal),
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

impl From<DecodeError> for Fault {
    fn from(error: DecodeError) -> Self {
        Self::Refused(Refusal::of_bytes(error))
    }
}

fn wrong_key() -> Fault {
    Fault::Refused(Reason::Key.because("it has another cluster key: give every node the same file"))
}

/// The reading half.
pub struct Opener<S> {
    stream: ReadHalf<S>,
    keys: Arc<StatelessTransportState>,
    records: u64,
    unread: Vec<u8>,
}

/// The writing half.
pub struct Sealer<S> {
    stream: WriteHalf<S>,
    keys: Arc<StatelessTransportState>,
    records: u64,
}

fn record(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u16).to_le_bytes(), content].concat()
}

async fn speak(
    stream: &mut (impl AsyncWrite + Unpin),
    noise: &mut HandshakeState,
) -> io::Result<()> {
    let mut message = [0; HANDSHAKE_BYTES];
    let len = noise.write_message(&[], &mut message).map_err(io::Error::other)?;
    stream.write_all(&record(&message[..len])).await
}

async fn listen(
    stream: &mut (impl AsyncRead + Unpin),
    noise: &mut HandshakeState,
) -> Result<(), Fault> {
    let mut message = [0; HANDSHAKE_BYTES];
    if usize::from(stream.read_u16_le().await?) != HANDSHAKE_BYTES {
        return Err(Fault::Refused(Refusal::out_of_turn()));
    }
    stream.read_exact(&mut message).await?;
    noise.read_message(&message, &mut []).map(drop).map_err(|_| wrong_key())
}

/// Shakes hands. The caller is proven only by its first message, as its handshake may be a replay.
pub async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
    mut stream: S,
    key: &ClusterKey,
    is_caller: bool,
) -> Result<(Opener<S>, Sealer<S>), Fault> {
    stream.write_u8(WIRE_VERSION).await?;
    let version = stream.read_u8().await?;
    if version != WIRE_VERSION {
        return Err(DecodeError::Version(version).into());
    }
    let key = key.handshake_key();
    let start = || {
        let builder = snow::Builder::new(NOISE.parse()?).prologue(&[WIRE_VERSION])?.psk(0, &key)?;
        if is_caller { builder.build_initiator() } else { builder.build_responder() }
    };
    let mut noise = start().map_err(io::Error::other)?;
    if is_caller {
        speak(&mut stream, &mut noise).await?;
        listen(&mut stream, &mut noise).await?;
    } else if let Err(fault) = listen(&mut stream, &mut noise).await {
        // An answer that fails the caller's check too, so that both logs name the cause.
        stream.write_all(&record(&[u8::MAX; HANDSHAKE_BYTES])).await?;
        return Err(fault);
    } else {
        speak(&mut stream, &mut noise).await?;
    }
    let keys = Arc::new(noise.into_stateless_transport_mode().map_err(io::Error::other)?);
    let (reading, writing) = tokio::io::split(stream);
    let opener = Opener { stream: reading, keys: keys.clone(), records: 0, unread: Vec::new() };
    Ok((opener, Sealer { stream: writing, keys, records: 0 }))
}

/// The bare stream again, from after the last message.
pub fn unseal<S: Unpin>(opener: Opener<S>, sealer: Sealer<S>) -> S {
    opener.stream.unsplit(sealer.stream)
}

impl<S: AsyncRead> Opener<S> {
    /// The next message. After it is cancelled, the connection is of no more use.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Result<M, Fault> {
        loop {
            if let Some((message, len)) = control::decode(&self.unread)? {
                self.unread = self.unread.split_off(len);
                return Ok(message);
            }
            let mut sealed = vec![0; self.stream.read_u16_le().await?.into()];
            self.stream.read_exact(&mut sealed).await?;
            let mut plain = vec![0; sealed.len()];
            let len = self.keys.read_message(self.records, &sealed, &mut plain).map_err(|_| {
                Fault::Refused(
                    Reason::Key.because("its traffic was changed or replayed on the way"),
                )
            })?;
            self.records += 1;
            self.unread.extend(&plain[..len]);
        }
    }
}

impl<S: AsyncWrite> Sealer<S> {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        for plain in control::encode(message).chunks(MOST_PLAIN_BYTES) {
            let mut sealed = vec![0; plain.len() + TAG_BYTES];
            self.keys.write_message(self.records, plain, &mut sealed).map_err(io::Error::other)?;
            self.records += 1;
            self.stream.write_all(&record(&sealed)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::duplex;

    const ROOM: usize = 1 << 20;

    async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<String, Fault> {
        secure(stream, &ClusterKey::new(b"key"), false).await?.0.next().await
    }

    fn reason<T>(result: Result<T, Fault>) -> Option<Reason> {
        let Err(Fault::Refused(refusal)) = result else { return None };
        Some(refusal.reason)
    }

    #[tokio::test]
    async fn a_recorded_call_shows_nothing_and_cannot_be_played_again() {
        let secret = "a secret ".repeat(20_000);
        let ((caller, near), (far, callee)) = (duplex(ROOM), duplex(ROOM));
        let ((mut from_caller, mut to_caller), (mut from_callee, mut to_callee)) =
            (tokio::io::split(near), tokio::io::split(far));
        let mut tape = Vec::new();
        let tap = async {
            while let Ok(byte) = from_caller.read_u8().await {
                tape.push(byte);
                to_callee.write_u8(byte).await.unwrap();
            }
        };
        let call = async {
            let (_, mut sealer) = secure(caller, &ClusterKey::new(b"key"), true).await.unwrap();
            sealer.send(&secret).await.unwrap();
        };
        let back = tokio::io::copy(&mut from_callee, &mut to_caller);
        let (heard, ..) = tokio::join!(answer(callee), call, tap, back);
        assert!(heard.unwrap() == secret && !tape.windows(6).any(|bytes| bytes == b"secret"));

        let (mut player, callee) = duplex(ROOM);
        player.write_all(&tape).await.unwrap();
        assert_eq!(reason(answer(callee).await), Some(Reason::Key));
    }

    #[tokio::test]
    async fn both_sides_learn_that_their_keys_differ() {
        let ((caller, callee), key) = (duplex(ROOM), ClusterKey::new(b"other"));
        let (called, answered) = tokio::join!(secure(caller, &key, true), answer(callee));
        assert_eq!([reason(called), reason(answered)], [Some(Reason::Key); 2]);
    }
}
