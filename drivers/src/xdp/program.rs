//! The XDP program that hands one UDP port's packets to AF_XDP sockets, and passes all else.

use crate::Doing;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use zerocopy::{Immutable, IntoBytes};

// From linux/bpf.h and linux/if_link.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const XDP_FLAGS_SKB_MODE: u32 = 2;
const XDP_PASS: i32 = 2;
const HELPER_REDIRECT_MAP: i32 = 51;
const PSEUDO_MAP_FD: u8 = 1;
const LOAD_WORD: u8 = 0x61;
const LOAD_HALF: u8 = 0x69;
const LOAD_BYTE: u8 = 0x71;
const LOAD_WIDE: u8 = 0x18;
const MOVE: u8 = 0xb7;
const MOVE_REGISTER: u8 = 0xbf;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const JUMP_IF_ABOVE_REGISTER: u8 = 0x2d;
const JUMP32_IF_UNEQUAL: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// Queues that the map has room for.
const QUEUES: u32 = 256;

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

fn assemble(address: SocketAddrV4, map: &OwnedFd) -> Vec<Instruction> {
    let half = |value: u16| i32::from(value.to_be());
    // r2 and r3: the packet's start and end. Jumps get their target below.
    let mut code = vec![
        op(LOAD_WORD, 2, 1, 0, 0),
        op(LOAD_WORD, 3, 1, 4, 0),
        op(MOVE_REGISTER, 4, 2, 0, 0),
        op(ADD, 4, 0, 0, super::headers::BYTES as i32),
        op(JUMP_IF_ABOVE_REGISTER, 4, 3, 0, 0),
    ];
    for (load, offset, mask, expected) in [
        (LOAD_HALF, 12, -1, half(0x0800)), // IPv4
        (LOAD_BYTE, 14, -1, 0x45),         // without options
        (LOAD_HALF, 20, half(0x3fff), 0),  // not a fragment
        (LOAD_BYTE, 23, -1, libc::IPPROTO_UDP),
        (LOAD_WORD, 30, -1, i32::from_ne_bytes(address.ip().octets())),
        (LOAD_HALF, 36, -1, half(address.port())),
    ] {
        code.push(op(load, 4, 2, offset, 0));
        code.extend((mask != -1).then(|| op(AND, 4, 0, 0, mask)));
        code.push(op(JUMP32_IF_UNEQUAL, 4, 0, 0, expected));
    }
    // bpf_redirect_map(map, queue, XDP_PASS): the last is its verdict if the queue has no socket.
    code.extend([
        op(LOAD_WORD, 2, 1, 16, 0),
        op(LOAD_WIDE, 1, PSEUDO_MAP_FD, 0, map.as_raw_fd()),
        op(0, 0, 0, 0, 0),
        op(MOVE, 3, 0, 0, XDP_PASS),
        op(CALL, 0, 0, 0, HELPER_REDIRECT_MAP),
        op(EXIT, 0, 0, 0, 0),
    ]);
    let pass = code.len();
    for (at, instruction) in code.iter_mut().enumerate() {
        if matches!(instruction.code, JUMP_IF_ABOVE_REGISTER | JUMP32_IF_UNEQUAL) {
            instruction.offset = (pass - at - 1) as i16;
        }
    }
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
    sockets: OwnedFd,
    _link: OwnedFd,
}

impl Redirect {
    /// Redirects packets for `address`. The attach is generic, which resets no NIC, and the
    /// kernel refuses it where another program is attached.
    pub fn attach(interface: u32, address: SocketAddrV4) -> io::Result<Self> {
        // SAFETY: no addresses. The fields: type, key size, value size, entries.
        let sockets =
            unsafe { bpf_object(MAP_CREATE, &[[MAP_TYPE_XSKMAP, 4, 4, QUEUES].as_bytes()]) }
                .doing("making the socket map, which needs CAP_BPF and CAP_NET_ADMIN")?;
        let code = assemble(address, &sockets);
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
        let fields = [program.as_raw_fd() as u32, interface, ATTACH_XDP, XDP_FLAGS_SKB_MODE];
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
        Ok(Self { sockets, _link: link })
    }

    /// Hands the packets that arrive on `queue` to `socket`, which is bound to it.
    pub fn serve(&self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        let (map, socket) = ([self.sockets.as_raw_fd(), 0], socket.as_raw_fd());
        // SAFETY: the key and the value outlive the call.
        unsafe { bpf(MAP_UPDATE_ELEM, &[map.as_bytes(), &pointer(&queue), &pointer(&socket)]) }
            .map(drop)
            .doing("adding the socket to the map")
    }
}
