//! One end of a reliable connection.

use super::memory::blame_limit;
use super::sys::*;
use super::{Owned, Queues, check};
use crate::Doing;
use std::io;
use std::sync::Arc;
use unisono_uapi::verbs::QueueAddress;

/// No call tells how much a device takes inline, and asking for more fails, so these are tried in
/// turn. The first makes a request of 256 bytes on the commonest devices.
const INLINE_WISHES: [u32; 4] = [220, 96, 32, 0];
/// Sequence numbers of packets have 24 bits.
const PACKET_MASK: u32 = (1 << 24) - 1;
const MOST_READS: i32 = 16;
/// A request is sent once more than this. Soft-RoCE would take 7 to mean for ever (`rxe_comp.c`).
const RETRIES: u8 = 6;
/// Here 7 does mean for ever, so a receiver that is out of buffers holds its senders up, and fails none.
const RETRIES_WHEN_NOT_READY: u8 = 7;
/// The code for 0.16 ms between those.
const NOT_READY_PAUSE: u8 = 8;

/// The way from a port to a peer's.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub address: ibv_ah_attr,
    pub mtu: u16,
    /// A request waits `4.096 µs << timeout` for its acknowledgement.
    pub timeout: u8,
}

#[derive(Debug)]
pub struct QueuePair {
    raw: Owned<ibv_qp>,
    pub address: QueueAddress,
    /// The longest packet that a request can carry in itself.
    pub inline_bytes: usize,
    queues: Arc<Queues>,
}

impl QueuePair {
    /// A queue pair on `port` with room for `depth` requests, in the partition at that index.
    pub fn new(queues: &Arc<Queues>, port: u8, partition: u16, depth: usize) -> io::Result<Self> {
        let device = &queues.device;
        let create = |max_inline_data| {
            let mut wish = ibv_qp_init_attr {
                send_cq: queues.completions.raw,
                recv_cq: queues.completions.raw,
                srq: queues.receives.raw,
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            wish.cap = ibv_qp_cap {
                max_send_wr: depth as u32,
                max_send_sge: 1,
                max_inline_data,
                ..wish.cap
            };
            // SAFETY: the queue pair keeps the queues.
            let raw = unsafe {
                let raw = (device.library.ibv_create_qp)(device.domain.raw, &mut wish);
                Owned::new(raw, device.library.ibv_destroy_qp)
            };
            // The call writes back what it granted: ibv_create_qp(3).
            raw.map(|raw| (raw, wish.cap.max_inline_data as usize))
        };
        let [first, others @ ..] = INLINE_WISHES;
        let made =
            others.into_iter().fold(create(first), |made, wish| made.or_else(|_| create(wish)));
        let (raw, inline_bytes) =
            made.map_err(|error| blame_limit(error, depth * 512)).doing("making a queue pair")?;
        let address = QueueAddress {
            // SAFETY: it was just made.
            number: unsafe { (*raw.raw).qp_num },
            // So that no late packet of an earlier owner of the number is taken.
            first_packet: u32::from_le_bytes(crate::random()?) & PACKET_MASK,
            reads_served: device.limits.max_qp_rd_atom.clamp(0, MOST_READS) as u8,
        };
        let pair = Self { raw, address, inline_bytes, queues: queues.clone() };
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: partition,
            port_num: port,
            // Each access still needs a key that allows it.
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        pair.modify(attributes, mask).doing("setting up a queue pair").map(|()| pair)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: u32) -> io::Result<()> {
        let modify = self.queues.device.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(unsafe { modify(self.raw.raw, &mut attributes, mask | IBV_QP_STATE) })
    }

    /// Makes it ready to receive from `peer`, and then to send. Each step has exactly the
    /// attributes that ibv_modify_qp(3) requires of it.
    pub fn connect(&self, peer: QueueAddress, path: Path) -> io::Result<()> {
        let reads = self.queues.device.limits.max_qp_init_rd_atom.clamp(0, MOST_READS) as u8;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: path.address,
            path_mtu: (IBV_MTU_256 + (path.mtu >> 8).max(1).ilog2()).min(IBV_MTU_4096),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet & PACKET_MASK,
            max_dest_rd_atomic: self.address.reads_served,
            min_rnr_timer: NOT_READY_PAUSE,
            sq_psn: self.address.first_packet,
            // The device holds further reads back. More than the peer serves would be an error.
            max_rd_atomic: reads.min(peer.reads_served),
            retry_cnt: RETRIES,
            rnr_retry: RETRIES_WHEN_NOT_READY,
            timeout: path.timeout,
            ..Default::default()
        };
        let to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(attributes, to_receive | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
            .doing("resolving the peer's address")?;
        let to_send = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
        let attributes = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes };
        self.modify(attributes, to_send | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY).doing("connecting")
    }

    /// Stops it. What it holds is completed with an error.
    pub fn halt(&self) {
        // It fails only if the device is gone, which stops it too.
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
    }

    /// Whether the bytes of each write that comes here appear in order. Only a connected queue pair
    /// can tell, and it says nothing of the order between writes: ibv_query_qp_data_in_order(3).
    pub fn places_writes_in_order(&self) -> bool {
        let query = self.queues.device.library.ibv_query_qp_data_in_order;
        // SAFETY: the queue pair is alive.
        query.is_some_and(|query| unsafe { query(self.raw.raw, IBV_WR_RDMA_WRITE, 0) } == 1)
    }

    /// Posts a chain of requests.
    ///
    /// # Safety
    /// The memory that they name must be fit for them until they complete or the queue pair is
    /// dropped. Inline bytes are copied during the call: ibv_post_send(3).
    #[inline(always)]
    pub unsafe fn post(&self, first: *mut ibv_send_wr) -> io::Result<()> {
        let post = self.queues.device.ops.post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        check(unsafe { post(self.raw.raw, first, &mut std::ptr::null_mut()) })
    }
}
