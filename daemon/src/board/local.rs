//! `unisono board submit --local`: a board and a worker inside the command, for one task.

use super::client::Client;
use super::config::{Account, Slots};
use super::process::Runner;
use super::{serve, show, worker};
use crate::daemon::config::Seed;
use crate::daemon::key::ClusterKey;
use anyhow::{Result, bail};
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::net::TcpListener;
use unisono_board::store::Store;
use unisono_board::task::Task;

/// Starts both on the loopback interface, under a key that never leaves the process.
pub async fn start(task: &Task, slots: Option<Slots>) -> Result<Client> {
    let widest = task.subtasks.iter().map(|subtask| subtask.slots()).max().unwrap_or(1);
    let slots = match slots {
        Some(Slots(slots)) if slots < widest => bail!("a subtask needs --slots {widest}"),
        Some(Slots(slots)) => slots,
        None => Slots::default().0.max(widest),
    };
    let user = Account::default();
    if rustix::process::geteuid().is_root() {
        show::say(format_args!("work never runs as root, so it runs as {}", user.name));
    }
    crate::daemon::allow_most_files()?;
    let key = ClusterKey::new(&unisono_drivers::random::<32>()?);
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (for_board, for_worker) = (listen().await?, listen().await?);
    let place = for_board.local_addr()?;
    let boards = vec![Seed { host: place.ip().to_string(), port: Some(place.port()) }];
    let store = Store::in_memory(serve::new_board()?)?;
    tokio::spawn(serve::start(store, for_board, key.clone(), Duration::MAX)?);
    tokio::spawn(worker::run(
        for_worker,
        key.clone(),
        boards.clone(),
        slots,
        Runner::local(&user)?,
    ));
    Ok(Client { boards, key })
}
