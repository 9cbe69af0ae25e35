//! The part of `<infiniband/verbs.h>` that the driver uses, under its own names.
//!
//! A test has the C compiler check every size, offset and constant here against the header.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// Declares structs and constants, and for the test the C expressions that they must equal.
///
/// A struct marked `==` has the header's size, and one marked `<=` only starts as the header's does.
/// A field that lies in a union gives its path. Fields that start with `_` are padding.
macro_rules! mirror {
    (
        $(struct $name:ident $size:tt { $($field:ident $(@ $path:literal)?: $type:ty),* $(,)? })*
        $(const $constant_type:ty { $($constant:ident = $value:expr),* $(,)? })*
    ) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline(always)]
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $($(pub const $constant: $constant_type = $value;)*)*

        #[cfg(test)]
        fn claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let (name, size) = (stringify!($name), size_of::<$name>());
                claims.push(format!("{size} {} sizeof(struct {name})", stringify!($size)));
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                        claims.push(format!("offsetof(struct {name}, {path}) == {offset}"));
                        claims.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
                    }
                )*
            )*
            $($(claims.push(format!("{} == {}", stringify!($constant), $constant));)*)*
            claims
        }
    };
}

pub type ibv_pd = c_void;
pub type ibv_cq = c_void;
pub type ibv_srq = c_void;
type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

mirror! {
    struct ibv_device <= {
        _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64],
        dev_name: [c_char; 64],
    }
    struct ibv_context_ops == {
        _before_windows: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: usize,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _create_cq: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_srq: [usize; 7],
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        _before_send: [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        _rest: [usize; 6],
    }
    struct ibv_context <= { device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int }
    struct ibv_device_attr == {
        fw_ver: [c_char; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64,
        page_size_cap: u64, vendor_id: u32, _part: [u32; 2], max_qp: c_int, max_qp_wr: c_int,
        device_cap_flags: u32, max_sge: c_int, max_sge_rd: c_int, max_cq: c_int, max_cqe: c_int,
        max_mr: c_int, max_pd: c_int, max_qp_rd_atom: c_int, max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int, max_qp_init_rd_atom: c_int, _before_srq: [c_int; 13],
        max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    // The exported `ibv_query_port` fills the fields up to `flags`, however the header has grown.
    struct ibv_port_attr <= {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, _violations: [u32; 2], pkey_tbl_len: u16, lid: u16, sm_lid: u16,
        _subnet: [u8; 5], active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, port_cap_flags2: u16,
    }
    struct ibv_gid_entry == { gid: Gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    struct ibv_async_event == { element: *mut c_void, event_type: u32 }
    struct ibv_comp_channel == { context: *mut ibv_context, fd: c_int, refcnt: c_int }
    struct ibv_wc == {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, _source: [u32; 4],
    }
    struct ibv_mr == {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32,
        lkey: u32, rkey: u32,
    }
    struct ibv_mw == { context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32, handle: u32, kind @ "type": u32 }
    struct ibv_mw_bind_info == { mr: *mut ibv_mr, addr: u64, length: u64, mw_access_flags: u32 }
    struct ibv_global_route == { dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    struct ibv_ah_attr == {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8,
    }
    struct ibv_srq_init_attr == {
        srq_context: *mut c_void, max_wr @ "attr.max_wr": u32, max_sge @ "attr.max_sge": u32,
        srq_limit @ "attr.srq_limit": u32,
    }
    struct ibv_qp_cap == {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    struct ibv_qp_init_attr == {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    struct ibv_qp_attr == {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8,
        sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    struct ibv_qp <= { _owners: [usize; 6], handle: u32, qp_num: u32 }
    struct ibv_sge == { addr: u64, length: u32, lkey: u32 }
    struct ibv_recv_wr == { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    struct ibv_send_wr == {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        send_flags: u32, invalidate_rkey: u32, remote_addr @ "wr.rdma.remote_addr": u64,
        rkey @ "wr.rdma.rkey": u32, _other_transports: [u32; 7], mw @ "bind_mw.mw": *mut ibv_mw,
        mw_rkey @ "bind_mw.rkey": u32, bind_info @ "bind_mw.bind_info": ibv_mw_bind_info,
    }

    const c_int { IBV_TRANSPORT_IB = 0, IBV_FORK_DISABLED = 0 }
    const u8 { IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1 }
    const u32 {
        IBV_PORT_ACTIVE = 4, IBV_GID_TYPE_IB = 0, IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_MTU_256 = 1, IBV_MTU_4096 = 5,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24, IBV_MW_TYPE_2 = 2,
        IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_MW_BIND = 16,
        IBV_QPT_RC = 2, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
        IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
        IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_RDMA_READ = 4, IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8, IBV_WC_SUCCESS = 0,
        IBV_EVENT_CQ_ERR = 0, IBV_EVENT_QP_FATAL = 1, IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10, IBV_EVENT_SRQ_ERR = 14,
    }
}

/// `union ibv_gid`, whose other member aligns it.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// The C compiler's complaints about `claims`.
    fn refute(claims: &[String]) -> Option<String> {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.stderr(Stdio::piped()).spawn().unwrap();
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        source.extend(claims.iter().map(|it| format!("_Static_assert({it}, \"{it}\");\n")));
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
    }

    #[test]
    #[ignore = "needs verbs.h: scripts/test-verbs runs it"]
    fn every_struct_and_constant_matches_the_header() {
        if let Some(complaints) = refute(&super::claims()) {
            panic!("{complaints}");
        }
        assert!(refute(&["IBV_WR_SEND == 3".into()]).is_some());
    }
}
