//! The hand-over through iceoryx2: loan, send, receive and release, with the payload untouched.

use super::work::Pair;
use anyhow::{Result, ensure};
use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use unisono::Endpoint;

pub struct Ports {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    is_first: bool,
    _node: Node<ipc::Service>,
}

impl Ports {
    /// Configured as in iceoryx2's own latency benchmark: one port a side, and no history.
    pub fn open(endpoint: &Endpoint, largest: usize) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let (rank, other) = (endpoint.rank().0, 1 - endpoint.rank().0);
        let mut their_pid = [0u32];
        endpoint.send(other, 0, &[std::process::id()])?;
        endpoint.recv(other, 0, &mut their_pid)?;
        let node = NodeBuilder::new()
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;
        let service = |pid: u32| -> Result<_> {
            let builder =
                node.service_builder(&format!("unisono-bench/{pid}").as_str().try_into()?);
            let builder = builder.publish_subscribe::<[u8]>().max_publishers(1).max_subscribers(1);
            Ok(builder
                .history_size(0)
                .subscriber_max_buffer_size(1)
                .enable_safe_overflow(true)
                .open_or_create()?)
        };
        let publisher = service(std::process::id())?
            .publisher_builder()
            .initial_max_slice_len(largest)
            .create()?;
        super::meet(endpoint)?;
        let subscriber = service(their_pid[0])?.subscriber_builder().create()?;
        super::meet(endpoint)?;
        Ok(Self { publisher, subscriber, is_first: rank == 0, _node: node })
    }
}

impl Pair for Ports {
    fn is_first(&self) -> bool {
        self.is_first
    }

    fn send(&mut self, size: usize, _round: usize) -> Result<()> {
        // SAFETY: shared memory starts as zeros, and any bytes are a `[u8]`.
        unsafe { self.publisher.loan_slice_uninit(size)?.assume_init() }.send()?;
        Ok(())
    }

    fn recv(&mut self, size: usize, _round: usize) -> Result<()> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                ensure!(sample.len() == size, "a buffer arrived with another length");
                return Ok(());
            }
            std::hint::spin_loop();
        }
    }
}
