//! The XDP program. It hands each queue's socket the packets for that socket's own UDP port, and
//! passes all else.

use super::headers::{IPV4_BYTES, IPV6_BYTES};
use crate::Doing;
use std::io;
use std::mem::offset_of;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use zerocopy::{Immutable, IntoBytes};

// From linux/bpf.h and linux/if_link.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const XDP_FLAGS_SKB_MODE: u32 = 2;
const XDP_FLAGS_DRV_MODE: u32 = 4;
const HELPER_MAP_LOOKUP: i32 = 1;
const XDP_PASS: i32 = 2;
const HELPER_REDIRECT_MAP: i32 = 51;
const PSEUDO_MAP_FD: u8 = 1;
const LOAD_WORD: u8 = 0x61;
const LOAD_HALF: u8 = 0x69;
const LOAD_BYTE: u8 = 0x71;
const LOAD_WIDE: u8 = 0x18;
const STORE_WORD: u8 = 0x63;
const MOVE: u8 = 0xb7;
const MOVE_REGISTER: u8 = 0xbf;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const JUMP_IF_ABOVE_REGISTER: u8 = 0x2d;
const JUMP32_IF_UNEQUAL: u8 = 0x56;
const JUMP32_IF_UNEQUAL_REGISTER: u8 = 0x5e;
const JUMP_IF_EQUAL: u8 = 0x15;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// Queues that the map has room for.
pub const QUEUES: u32 = 256;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

fn op(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") {
        source << 4 | destination
    } else {
        destination << 4 | source
    };
    Instruction { code, registers, offset, immediate }
}

/// The packets that a queue's socket gets, in network byte order.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    port: [u8; 2],
    padding: [u8; 2],
    ipv4: [u8; 4],
    ipv6: [u8; 16],
}

impl Target {
    pub fn new(port: u16, ips: [Option<IpAddr>; 2]) -> Self {
        let mut target = Self { port: port.to_be_bytes(), ..Self::default() };
        for ip in ips.into_iter().flatten() {
            match ip {
                IpAddr::V4(ip) => target.ipv4 = ip.octets(),
                IpAddr::V6(ip) => target.ipv6 = ip.octets(),
            }
        }
        target
    }
}

/// Aims every jump in `code` that has no target yet at its end.
fn land_jumps(code: &mut [Instruction]) {
    let jumps =
        [JUMP_IF_ABOVE_REGISTER, JUMP_IF_EQUAL, JUMP32_IF_UNEQUAL, JUMP32_IF_UNEQUAL_REGISTER];
    for (after, instruction) in (0..).zip(code.iter_mut().rev()) {
        if jumps.contains(&instruction.code) && instruction.offset == 0 {
            instruction.offset = after;
        }
    }
}

/// Redirects a packet of `len` bytes or more that has the `constants` (load, offset, mask, value),
/// and the `fields` (load, offset, offset in the target) of the [`Target`] at r0. Others go on.
/// r2 and r3 are the packet's start and end, and r7 is its queue.
fn redirect_if(
    len: usize,
    constants: &[(u8, i16, i32, i32)],
    fields: impl IntoIterator<Item = (u8, i16, usize)>,
    sockets: &OwnedFd,
) -> Vec<Instruction> {
    let mut code = vec![
        op(MOVE_REGISTER, 4, 2, 0, 0),
        op(ADD, 4, 0, 0, len as i32),
        op(JUMP_IF_ABOVE_REGISTER, 4, 3, 0, 0),
    ];
    for &(load, offset, mask, expected) in constants {
        code.push(op(load, 4, 2, offset, 0));
        code.extend((mask != -1).then(|| op(AND, 4, 0, 0, mask)));
        code.push(op(JUMP32_IF_UNEQUAL, 4, 0, 0, expected));
    }
    for (load, offset, in_target) in fields {
        code.extend([
            op(load, 4, 2, offset, 0),
            op(load, 5, 0, in_target as i16, 0),
            op(JUMP32_IF_UNEQUAL_REGISTER, 4, 5, 0, 0),
        ]);
    }
    // bpf_redirect_map(map, queue, XDP_PASS): the last is its verdict if the queue has no socket.
    code.extend([
        op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, sockets.as_raw_fd()),
        op(0, 0, 0, 0, 0),
        op(MOVE_REGISTER, 2, 7, 0, 0),
        op(MOVE, 3, 0, 0, XDP_PASS),
        op(CALL, 0, 0, 0, HELPER_REDIRECT_MAP),
        op(EXIT, 0, 0, 0, 0),
    ]);
    land_jumps(&mut code);
    code
}

fn assemble(targets: &OwnedFd, sockets: &OwnedFd) -> Vec<Instruction> {
    let half = |value: u16| i32::from(value.to_be());
    let (port, ipv4, ipv6) =
        (offset_of!(Target, port), offset_of!(Target, ipv4), offset_of!(Target, ipv6));
    let mut code = vec![
        op(MOVE_REGISTER, 6, 1, 0, 0),
        op(LOAD_WORD, 7, 6, 16, 0),
        // bpf_map_lookup_elem(targets, &queue)
        op(STORE_WORD, 10, 7, -4, 0),
        op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, targets.as_raw_fd()),
        op(0, 0, 0, 0, 0),
        op(MOVE_REGISTER, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(CALL, 0, 0, 0, HELPER_MAP_LOOKUP),
        op(JUMP_IF_EQUAL, 0, 0, 0, 0),
        op(LOAD_WORD, 2, 6, 0, 0),
        op(LOAD_WORD, 3, 6, 4, 0),
    ];
    let constants = [
        (LOAD_HALF, 12, -1, half(0x0800)), // IPv4
        (LOAD_BYTE, 14, -1, 0x45),         // without options
        (LOAD_HALF, 20, half(0x3fff), 0),  // not a fragment
        (LOAD_BYTE, 23, -1, libc::IPPROTO_UDP),
    ];
    code.extend(redirect_if(
        IPV4_BYTES,
        &constants,
        [(LOAD_HALF, 36, port), (LOAD_WORD, 30, ipv4)],
        sockets,
    ));
    let constants = [
        (LOAD_HALF, 12, -1, half(0x86dd)), // IPv6
        (LOAD_BYTE, 14, 0xf0, 0x60),
        (LOAD_BYTE, 20, -1, libc::IPPROTO_UDP), // without extension headers
    ];
    let address = (0..16).step_by(4).map(|at| (LOAD_WORD, 38 + at as i16, ipv6 + at));
    code.extend(redirect_if(
        IPV6_BYTES,
        &constants,
        address.chain([(LOAD_HALF, 56, port)]),
        sockets,
    ));
    land_jumps(&mut code);
    code.extend([op(MOVE, 0, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)]);
    code
}

/// Calls `bpf(2)` with the leading fields of its attribute union.
///
/// # Safety
/// Addresses among the fields must be valid for the command.
unsafe fn bpf(command: i32, fields: &[&[u8]]) -> io::Result<i32> {
    let attribute = fields.concat();
    // SAFETY: the kernel reads `attribute`, and what it points to by the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attribute.as_ptr(), attribute.len()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// [`bpf`] for commands that make a descriptor.
///
/// # Safety
/// As for [`bpf`], and the command must be one of those.
unsafe fn bpf_object(command: i32, fields: &[&[u8]]) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise; the descriptor is new.
    unsafe { bpf(command, fields).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn pointer<T: ?Sized>(to: &T) -> [u8; 8] {
    (std::ptr::from_ref(to).expose_provenance() as u64).to_ne_bytes()
}

/// The program on an interface. It goes when this does, or when the process dies.
#[derive(Debug)]
pub struct Redirect {
    targets: OwnedFd,
    sockets: OwnedFd,
    _link: OwnedFd,
}

/// Sets the entry for `queue`, or deletes it if there is no `value`.
fn change(map: &OwnedFd, queue: u32, value: Option<&[u8]>) -> io::Result<()> {
    let (command, value) =
        value.map_or((MAP_DELETE_ELEM, [0; 8]), |it| (MAP_UPDATE_ELEM, pointer(it)));
    // SAFETY: the key and the value outlive the call, and callers give the map's size of value.
    unsafe { bpf(command, &[[map.as_raw_fd(), 0].as_bytes(), &pointer(&queue), &value]) }.map(drop)
}

impl Redirect {
    /// Makes the two maps, and loads the program that reads them.
    pub fn load() -> io::Result<[OwnedFd; 3]> {
        let map = |kind, value_bytes: usize| {
            // SAFETY: no addresses. The fields: type, key size, value size, entries.
            unsafe { bpf_object(MAP_CREATE, &[[kind, 4, value_bytes as u32, QUEUES].as_bytes()]) }
                .doing("making a map, which needs CAP_BPF and CAP_NET_ADMIN")
        };
        let (targets, sockets) =
            (map(MAP_TYPE_ARRAY, size_of::<Target>())?, map(MAP_TYPE_XSKMAP, 4)?);
        let code = assemble(&targets, &sockets);
        // The program calls no helper that asks for a licence.
        let (kind, licence) = ([PROG_TYPE_XDP, code.len() as u32], c"");
        let no_log_version_or_flags = [0; 24];
        let fields: [&[u8]; 5] = [
            kind.as_bytes(),
            &pointer(&code[..]),
            &pointer(licence),
            &no_log_version_or_flags,
            b"unisono\0",
        ];
        // SAFETY: `code` and `licence` outlive the call.
        let program = unsafe { bpf_object(PROG_LOAD, &fields) }.doing("loading the XDP program")?;
        Ok([targets, sockets, program])
    }

    /// Attaches the program, which the kernel refuses where there is another.
    pub fn attach(interface: u32, is_native: bool) -> io::Result<Self> {
        let [targets, sockets, program] = Self::load()?;
        let mode = if is_native { XDP_FLAGS_DRV_MODE } else { XDP_FLAGS_SKB_MODE };
        let fields = [program.as_raw_fd() as u32, interface, ATTACH_XDP, mode];
        // SAFETY: no addresses.
        let link =
            unsafe { bpf_object(LINK_CREATE, &[fields.as_bytes()]) }.map_err(
                |error| match error.raw_os_error() {
                    Some(libc::EBUSY | libc::EEXIST) => {
                        io::Error::other("it has another XDP program")
                    }
                    _ => {
                        io::Error::new(error.kind(), format!("attaching the XDP program: {error}"))
                    }
                },
            )?;
        Ok(Self { targets, sockets, _link: link })
    }

    /// Hands `target`'s packets that arrive on `queue` to `socket`, which is bound to it.
    pub fn serve(&self, queue: u32, target: Target, socket: BorrowedFd<'_>) -> io::Result<()> {
        change(&self.targets, queue, Some(target.as_bytes()))
            .and_then(|()| change(&self.sockets, queue, Some(socket.as_raw_fd().as_bytes())))
            .doing("adding the socket to the map")
    }

    /// Passes all that arrives on `queue` again.
    pub fn release(&self, queue: u32) {
        // A socket that has closed has left the map already.
        let _ = change(&self.sockets, queue, None);
    }
}
