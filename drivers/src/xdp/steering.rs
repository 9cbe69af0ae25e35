//! Flow steering: a rule in the NIC that sends one UDP port's packets to one queue.
//!
//! A rule does not die with a descriptor. One that a killed process left only steers a port, and
//! is removed when its queue is next handed out.

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

// From linux/ethtool.h.
const GET_RINGS: u32 = 0x2d;
const GET_RULE_COUNT: u32 = 0x2e;
const GET_RULE: u32 = 0x2f;
const GET_ALL_RULES: u32 = 0x30;
const DELETE_RULE: u32 = 0x31;
const INSERT_RULE: u32 = 0x32;
const GET_CHANNELS: u32 = 0x3c;
const UDP_V4_FLOW: u32 = 2;
const UDP_V6_FLOW: u32 = 6;
const LOCATION_SPECIAL: u64 = 1 << 31;
const LOCATION_ANY: u32 = u32::MAX;
/// The most rules that are looked through.
const MOST_RULES: usize = 8191;

/// `struct ethtool_rx_flow_spec`, each union joined with the extension after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Flow {
    kind: u32,
    fields: [u8; 72],
    mask: [u8; 72],
    padding: u32,
    queue: u64,
    location: u32,
    end_padding: u32,
}

/// `struct ethtool_rxnfc`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    command: u32,
    kind: u32,
    data: u64,
    flow: Flow,
    count: u32,
    locations: [u32; MOST_RULES],
}

impl Flow {
    fn to(address: SocketAddr, queue: u32) -> Self {
        let (kind, ip) = match address.ip() {
            IpAddr::V4(ip) => (UDP_V4_FLOW, ip.octets().to_vec()),
            IpAddr::V6(ip) => (UDP_V6_FLOW, ip.octets().to_vec()),
        };
        let mut flow = Self { kind, queue: queue.into(), ..Self::new_zeroed() };
        // The source address, the destination address, and then the two ports.
        for (at, value) in [(ip.len(), &ip[..]), (2 * ip.len() + 2, &address.port().to_be_bytes())]
        {
            flow.fields[at..][..value.len()].copy_from_slice(value);
            flow.mask[at..][..value.len()].fill(0xff);
        }
        flow
    }
}

/// Makes one `SIOCETHTOOL` call, whose command is the first word of `request`.
fn ethtool(interface: &str, request: &mut [u8]) -> io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: zeros are a valid `ifreq`.
    let mut call: libc::ifreq = unsafe { std::mem::zeroed() };
    call.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(interface.bytes())
        .for_each(|(to, from)| *to = from as _);
    call.ifr_ifru.ifru_data = request.as_mut_ptr().cast();
    // SAFETY: each caller passes the struct of its command, and a count that the struct holds.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The receive queues that an interface has now, if its driver says.
pub fn receive_queues(interface: &str) -> Option<u32> {
    // `struct ethtool_channels`: the command, four limits, then receive, transmit, other, combined.
    let mut channels = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
    let counted = ethtool(interface, channels.as_mut_bytes()).map(|()| channels[5] + channels[8]);
    let rings =
        || ask(&mut |it| ethtool(interface, it.as_mut_bytes()), GET_RINGS, Flow::new_zeroed());
    counted.or_else(|_| rings().map(|it| it.data as u32)).ok().filter(|&count| count > 0)
}

type Nic<'a> = dyn FnMut(&mut Request) -> io::Result<()> + 'a;

fn ask(nic: &mut Nic<'_>, command: u32, flow: Flow) -> io::Result<Box<Request>> {
    let mut request = Request::new_box_zeroed().map_err(|_| Errno::NOMEM)?;
    (request.command, request.flow) = (command, flow);
    if command == GET_ALL_RULES {
        request.count = MOST_RULES as u32;
    }
    nic(&mut request).map(|()| request)
}

/// Inserts `flow` in place of any rule of its shape for its queue, and returns its location.
fn insert(nic: &mut Nic<'_>, mut flow: Flow) -> io::Result<u32> {
    let table = ask(nic, GET_RULE_COUNT, Flow::new_zeroed())?.data;
    let all = ask(nic, GET_ALL_RULES, Flow::new_zeroed())?;
    let mut used = Vec::new();
    for &location in all.locations.iter().take(all.count as usize) {
        let other = ask(nic, GET_RULE, Flow { location, ..Flow::new_zeroed() })?.flow;
        if (other.kind, other.mask, other.queue) == (flow.kind, flow.mask, flow.queue) {
            ask(nic, DELETE_RULE, other)?;
        } else {
            used.push(location);
        }
    }
    // The last places have the lowest priority, and so displace no rule of the operator's.
    let free = (0..(all.data & !LOCATION_SPECIAL) as u32).rev().find(|it| !used.contains(it));
    let is_placed_by_driver = table & LOCATION_SPECIAL != 0;
    flow.location = if is_placed_by_driver { LOCATION_ANY } else { free.ok_or(Errno::NOSPC)? };
    Ok(ask(nic, INSERT_RULE, flow)?.flow.location)
}

/// A rule, which goes when this does.
#[derive(Debug)]
pub struct Rule {
    interface: String,
    location: u32,
}

impl Rule {
    pub fn insert(interface: &str, address: SocketAddr, queue: u32) -> io::Result<Self> {
        match insert(&mut |it| ethtool(interface, it.as_mut_bytes()), Flow::to(address, queue)) {
            Ok(location) => Ok(Self { interface: interface.into(), location }),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Err(io::Error::other(
                format!("the driver lacks it, or it needs `ethtool -K {interface} ntuple on`"),
            )),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        let flow = Flow { location: self.location, ..Flow::new_zeroed() };
        // The interface may have gone, and its rules with it.
        let _ = ask(&mut |it| ethtool(&self.interface, it.as_mut_bytes()), DELETE_RULE, flow);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::mem::offset_of;

    /// No test host has a NIC that steers, so a table stands in for one.
    #[test]
    fn a_rule_takes_a_free_place_and_replaces_one_left_behind() {
        let rule = |address: &str, queue| Flow::to(address.parse().unwrap(), queue);
        let operators = Flow { mask: [1; 72], ..rule("192.0.2.1:7", 1) };
        let mut table = [None, None, Some(rule("192.0.2.1:5", 1)), Some(operators)];
        let mut nic = |request: &mut Request| {
            let at = request.flow.location as usize;
            request.data = table.len() as u64;
            match request.command {
                GET_ALL_RULES => {
                    let used: Vec<_> = (0..4).filter(|&at| table[at as usize].is_some()).collect();
                    request.locations[..used.len()].copy_from_slice(&used);
                    request.count = used.len() as u32;
                }
                GET_RULE => request.flow = Flow { location: at as u32, ..table[at].unwrap() },
                DELETE_RULE => table[at] = None,
                INSERT_RULE => assert!(table[at].replace(request.flow).is_none()),
                _ => {}
            }
            Ok(())
        };
        let rules =
            [("192.0.2.1:9", 1), ("[2001:db8::1]:9", 1), ("192.0.2.1:10", 2), ("192.0.2.1:11", 3)];
        let places = rules.map(|(address, queue)| insert(&mut nic, rule(address, queue)).ok());
        assert_eq!(places, [Some(2), Some(1), Some(0), None]);
        assert_eq!(table[3], Some(operators));
    }

    #[test]
    fn the_layouts_and_numbers_are_the_kernels() {
        let at = |field: &str| format!("offsetof(struct ethtool_rxnfc, {field})");
        let flow = offset_of!(Request, flow);
        let marked = |address: &str, skip| {
            let mask = Flow::to(address.parse().unwrap(), 0).mask;
            flow + offset_of!(Flow, mask) + (0..72).filter(|&at| mask[at] != 0).nth(skip).unwrap()
        };
        let numbers = [
            ("ETHTOOL_GRXRINGS", GET_RINGS),
            ("ETHTOOL_GRXCLSRLCNT", GET_RULE_COUNT),
            ("ETHTOOL_GRXCLSRULE", GET_RULE),
            ("ETHTOOL_GRXCLSRLALL", GET_ALL_RULES),
            ("ETHTOOL_SRXCLSRLDEL", DELETE_RULE),
            ("ETHTOOL_SRXCLSRLINS", INSERT_RULE),
            ("ETHTOOL_GCHANNELS", GET_CHANNELS),
            ("UDP_V4_FLOW", UDP_V4_FLOW),
            ("UDP_V6_FLOW", UDP_V6_FLOW),
            ("RX_CLS_LOC_ANY", LOCATION_ANY),
            ("RX_CLS_LOC_SPECIAL", LOCATION_SPECIAL as u32),
            ("sizeof(struct ethtool_channels)", 36),
            ("offsetof(struct ethtool_channels, rx_count)", 20),
        ];
        let offsets = [
            ("fs.h_u", flow + offset_of!(Flow, fields)),
            ("fs.ring_cookie", flow + offset_of!(Flow, queue)),
            ("fs.location", flow + offset_of!(Flow, location)),
            ("rule_cnt", offset_of!(Request, count)),
            ("rule_locs", offset_of!(Request, locations)),
            ("fs.m_u.udp_ip4_spec.ip4dst", marked("192.0.2.1:9", 0)),
            ("fs.m_u.udp_ip4_spec.pdst", marked("192.0.2.1:9", 4)),
            ("fs.m_u.udp_ip6_spec.ip6dst", marked("[::1]:9", 0)),
            ("fs.m_u.udp_ip6_spec.pdst", marked("[::1]:9", 16)),
        ];
        let mut compiler = std::process::Command::new("cc");
        compiler.args([
            "-fsyntax-only",
            "-include",
            "stddef.h",
            "-include",
            "linux/ethtool.h",
            "-xc",
            "-",
        ]);
        let mut compiler = compiler.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let claims = numbers.map(|(name, value)| (name.to_owned(), value as usize));
        for (name, value) in
            claims.into_iter().chain(offsets.map(|(field, value)| (at(field), value)))
        {
            writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({name} == {value}, \"\");")
                .unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
