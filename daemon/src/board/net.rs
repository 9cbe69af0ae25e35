//! Sealed connections among boards, workers and clients.

use super::config::BOARD_PORT;
use crate::daemon::cluster::callers::Strangers;
use crate::daemon::cluster::wire::{self, Fault, Opener, Sealer};
use crate::daemon::cluster::{HANDSHAKE_PATIENCE, tune};
use crate::daemon::config::Seed;
use crate::daemon::key::ClusterKey;
use crate::node::{ACCEPT_PAUSE, Refusals};
use anyhow::{Context, Result, anyhow};
use rustix::net::sockopt;
use serde::Serialize;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use unisono_board::message::Hello;

pub const REDIAL_PAUSE: Duration = Duration::from_millis(300);
/// Messages that may wait for one connection, or for one state machine.
pub const MOST_WAITING: usize = 4096;
/// A quiet connection is probed this often, so that one to a dead host ends.
const KEEPALIVE: Duration = Duration::from_secs(5);

pub type Channel = (Opener<TcpStream>, Sealer<TcpStream>);

pub fn explain(fault: Fault) -> anyhow::Error {
    match fault {
        Fault::Broken => anyhow!("the connection has ended"),
        Fault::Refused(refusal) => anyhow!(refusal.text),
    }
}

pub fn place_of(board: &Seed) -> (&str, u16) {
    (&board.host, board.port.unwrap_or(BOARD_PORT))
}

async fn secure(stream: TcpStream, key: &ClusterKey, is_caller: bool) -> Result<Channel, Fault> {
    let keep_alive = || {
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)
    };
    keep_alive().map_err(std::io::Error::from)?;
    wire::secure(tune(stream)?, key, is_caller).await
}

pub async fn dial(place: impl ToSocketAddrs, key: &ClusterKey, hello: Hello) -> Result<Channel> {
    let call = async {
        let stream = TcpStream::connect(place).await?;
        let mut channel = secure(stream, key, true).await.map_err(explain)?;
        channel.1.send(&hello).await.map_err(|error| explain(error.into()))?;
        Ok(channel)
    };
    timeout(HANDSHAKE_PATIENCE, call).await.ok().context("it does not answer")?
}

/// Serves each caller that proves that it has the key.
pub async fn accept_from<F: Future<Output = Result<(), Fault>> + Send>(
    listener: TcpListener,
    key: ClusterKey,
    serve: impl Fn(Hello, Channel) -> F + Clone + Send + 'static,
) {
    let (mut strangers, refusals) = (Strangers::default(), Arc::new(Refusals::new(true)));
    loop {
        let Ok((stream, address)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // One that is turned away calls again.
        let Some(token) = strangers.admit(address.ip()) else { continue };
        let (key, serve, refusals) = (key.clone(), serve.clone(), refusals.clone());
        let call = async move {
            let greeting = async move {
                let (mut opener, sealer) = secure(stream, &key, false).await?;
                let hello = opener.next().await?;
                drop(token);
                Ok::<_, Fault>((hello, (opener, sealer)))
            };
            let greeted = timeout(HANDSHAKE_PATIENCE, greeting).await;
            let (hello, channel) = greeted.unwrap_or(Err(Fault::Broken))?;
            serve(hello, channel).await
        };
        tokio::spawn(async move {
            if let Err(Fault::Refused(refusal)) = call.await {
                refusals.note(format_args!("a caller at {address}"), &refusal);
            }
        });
    }
}

/// Sends what comes from `outbox`, until that closes or the connection breaks.
pub async fn send_all(
    sealer: &mut Sealer<TcpStream>,
    outbox: &mut mpsc::Receiver<impl Serialize>,
) -> Result<(), Fault> {
    while let Some(message) = outbox.recv().await {
        sealer.send(&message).await?;
    }
    Ok(())
}
