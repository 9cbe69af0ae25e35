//! The agent's side of each rank's control connection.

use crate::channel::{Reader, Writer};
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use unisono_drivers::unix;
use unisono_uapi::Rank;
use unisono_uapi::control::{self, Departure, FromRank, Plan, ToRank};
use unisono_uapi::launch::FromAgent;

enum Seat {
    Vacant,
    Taken {
        writer: Writer,
        /// Another handle on the socket, to end it though a forked child holds the far end.
        socket: std::os::unix::net::UnixStream,
        /// Resolves once all that the rank said has been passed on.
        drained: Option<oneshot::Receiver<()>>,
    },
    Left,
}

struct State {
    seats: HashMap<Rank, Seat>,
    /// Everything told so far, for ranks that join later.
    news: Vec<u8>,
}

/// The ranks of this host, as members of the job.
pub struct Members {
    plan: Plan,
    launcher: Writer,
    state: Mutex<State>,
}

impl Members {
    pub fn new(plan: Plan, ranks: impl Iterator<Item = Rank>, launcher: Writer) -> Arc<Self> {
        let state =
            State { seats: ranks.map(|rank| (rank, Seat::Vacant)).collect(), news: Vec::new() };
        Arc::new(Self { plan, launcher, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    pub async fn accept_from(self: Arc<Self>, listener: OwnedFd) -> io::Result<()> {
        let listener = UnixListener::from_std(listener.into())?;
        let mut connections = JoinSet::new();
        loop {
            let (socket, _) = listener.accept().await?;
            if unix::own_users_process(&socket).is_some() {
                connections.spawn(self.clone().serve(socket.into_std()?));
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn serve(self: Arc<Self>, socket: std::os::unix::net::UnixStream) -> io::Result<()> {
        let (reading, writing) = UnixStream::from_std(socket.try_clone()?)?.into_split();
        let (mut reader, (writer, _)) = (Reader::new(reading), Writer::new(writing));
        let (_is_serving, drained) = oneshot::channel();
        let seated = match reader.next().await {
            Ok(Some(FromRank::Join(rank))) => {
                self.seat(rank, &writer, socket, drained).map(|()| rank)
            }
            Ok(_) => Err("it did not ask to join".into()),
            Err(error) => Err(error.to_string()),
        };
        let Ok(rank) = seated.map_err(|why| writer.send(&ToRank::Rejected(why))) else {
            return Ok(());
        };
        let mut departure = Departure::Died;
        while let Ok(Some(message)) = reader.next().await {
            match message {
                FromRank::Card(card) => self.launcher.send(&FromAgent::Card(rank, card)),
                FromRank::Blames(other) => self.launcher.send(&FromAgent::Blames(rank, other)),
                FromRank::Notice(text) => self.launcher.send(&FromAgent::Notice(text)),
                FromRank::Goodbye => departure = Departure::Closed,
                FromRank::Join(_) => break,
            }
        }
        self.state().seats.insert(rank, Seat::Left);
        self.launcher.send(&FromAgent::Left(rank, departure));
        Ok(())
    }

    fn seat(
        &self,
        rank: Rank,
        writer: &Writer,
        socket: std::os::unix::net::UnixStream,
        drained: oneshot::Receiver<()>,
    ) -> Result<(), String> {
        let State { seats, news } = &mut *self.state();
        match seats.get_mut(&rank) {
            Some(seat @ Seat::Vacant) => {
                writer.send(&ToRank::Welcome(self.plan.clone()));
                writer.send_bytes(news.clone());
                *seat = Seat::Taken { writer: writer.clone(), socket, drained: Some(drained) };
                Ok(())
            }
            Some(_) => Err(format!(
                "rank {rank} has joined once already: a rank calls `init` once, in one process"
            )),
            None => Err(format!("rank {rank} was not started on this host")),
        }
    }

    pub fn tell_all(&self, message: &ToRank) {
        let bytes = control::encode(message);
        let mut state = self.state();
        for seat in state.seats.values() {
            if let Seat::Taken { writer, .. } = seat {
                writer.send_bytes(bytes.clone());
            }
        }
        state.news.extend(bytes);
    }

    /// `rank`'s process has ended. Returns once the launcher has been told that it left.
    pub async fn see_off(&self, rank: Rank) {
        let drained = match self.state().seats.get_mut(&rank) {
            Some(Seat::Taken { socket, drained, .. }) => {
                // What is already in the socket can still be read.
                let _ = socket.shutdown(std::net::Shutdown::Both);
                drained.take()
            }
            Some(seat @ Seat::Vacant) => {
                *seat = Seat::Left;
                self.launcher.send(&FromAgent::Left(rank, Departure::Died));
                None
            }
            Some(Seat::Left) | None => None,
        };
        if let Some(drained) = drained {
            let _ = drained.await;
        }
    }
}
