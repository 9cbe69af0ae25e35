//! The agent's way to the launcher, with the heartbeat that shows its host to be alive.

use crate::channel::Writer;
use anyhow::{Context, Result};
use std::io;
use tokio::sync::oneshot;
use tokio::time::MissedTickBehavior;
use unisono_uapi::launch::{FromAgent, GREETING, HEARTBEAT};

/// Writes from a thread of its own, which beats on while the agent waits for a slow file system
/// to start a rank, or for a huge process to die.
pub struct Uplink {
    stop: oneshot::Sender<()>,
    written: oneshot::Receiver<io::Result<()>>,
}

impl Uplink {
    pub fn open() -> Result<(Self, Writer)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let (launcher, writing) = {
            let _inside = runtime.enter();
            Writer::new(tokio::io::stdout())
        };
        launcher.send_bytes(GREETING.to_vec());
        let ((stop, mut stopped), (report, written)) = (oneshot::channel(), oneshot::channel());
        let beats = launcher.clone();
        let serve = async move {
            let mut ticks = tokio::time::interval(HEARTBEAT);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = ticks.tick() => beats.send(&FromAgent::Alive),
                    _ = &mut stopped => break,
                }
            }
            drop(beats);
            let _ = report.send(writing.await.unwrap_or_else(|panic| Err(panic.into())));
        };
        std::thread::Builder::new().spawn(move || runtime.block_on(serve))?;
        Ok((Self { stop, written }, launcher))
    }

    /// Waits until every other writer is gone, and all is written.
    pub async fn close(self) -> Result<()> {
        drop(self.stop);
        self.written.await?.context("writing to the launcher")
    }
}
