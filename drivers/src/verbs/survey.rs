//! Finds this host's usable ports, and the addresses and partition of each.

use super::Options;
use super::ibv::Device;
use super::ibv::sys::*;
use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::sync::Arc;
use unisono_uapi::verbs::{MOST_GIDS, RdmaPort, Subnet};

/// The bit of a partition key that means full membership.
pub const FULL_MEMBER: u16 = 1 << 15;

/// A port that is fit for use.
#[derive(Debug)]
pub struct Found {
    pub(super) device: Arc<Device>,
    pub(super) number: u8,
    /// What peers are told of it.
    pub card: RdmaPort,
    /// The place in the port's table of each of the card's GIDs.
    pub(super) gid_indices: Vec<u8>,
    pub(super) partition_index: u16,
    pub(super) longest_message: usize,
    megabits: u32,
    is_near: bool,
}

impl Found {
    pub(super) fn is_active(&self) -> bool {
        self.device.port(self.number).is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }
}

/// This host's ports.
#[derive(Debug, Default)]
pub struct Survey {
    /// The usable ones, the preferred one first.
    pub ports: Vec<Found>,
    /// The name of each other device or port, and why it is not usable.
    pub unusable: Vec<(String, String)>,
}

fn interface_name(index: u32) -> Option<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: that is the room which the call needs. It writes nothing if it fails.
    unsafe { libc::if_indextoname(index, name.as_mut_ptr().cast()) };
    Some(CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.into())
}

/// The GIDs to offer. RoCE has each address once for each version, at indices that differ between
/// hosts and boots, so they are chosen by type. An address handle has 8 bits for the index.
fn usable_gids(table: &[ibv_gid_entry], number: u8, is_ethernet: bool) -> Vec<ibv_gid_entry> {
    let kind = if is_ethernet { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_IB };
    let is_usable = |it: &ibv_gid_entry| {
        it.port_num == number.into() && it.gid_type == kind && it.gid_index <= u8::MAX.into()
    };
    let mut gids: Vec<_> = table.iter().copied().filter(is_usable).collect();
    gids.sort_by_key(|it| is_ethernet && Ipv6Addr::from(it.gid.0).is_unicast_link_local());
    gids
}

fn read_number<T: std::str::FromStr>(path: String) -> Option<T> {
    std::fs::read_to_string(path).ok()?.split_whitespace().next()?.parse().ok()
}

/// Whether the device hangs on the memory node of the CPU that this thread runs on.
fn is_near(device: &str) -> bool {
    let cpu = rustix::thread::sched_getcpu();
    read_number::<u32>(format!("/sys/class/infiniband/{device}/device/numa_node")).is_some_and(
        |node| {
            std::fs::exists(format!("/sys/devices/system/cpu/cpu{cpu}/node{node}")).unwrap_or(false)
        },
    )
}

/// The port and its place among those that `options` name, unless they name only others.
fn examine(
    device: &Arc<Device>,
    device_name: &str,
    number: u8,
    options: &Options,
) -> Result<Option<(usize, Found)>, String> {
    let name = format!("{device_name}:{number}");
    let port = device.port(number).map_err(|error| format!("querying it: {error}"))?;
    let is_ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    let table = device.gids().map_err(|error| error.to_string())?;
    let mut gids = usable_gids(&table, number, is_ethernet);
    let place_of = |name: &str| options.ports.iter().position(|it| it == name);
    let mut place = place_of(&name).or(place_of(device_name));
    if place.is_none() && !options.ports.is_empty() {
        let place_of_gid = |it: &ibv_gid_entry| place_of(&interface_name(it.ndev_ifindex)?);
        gids.retain(|it| place_of_gid(it).is_some());
        place = gids.iter().filter_map(place_of_gid).min();
        if place.is_none() {
            return Ok(None);
        }
    }
    if port.state != IBV_PORT_ACTIVE {
        return Err("it is not active: check the link, and on InfiniBand the subnet manager".into());
    }
    if gids.is_empty() {
        return Err("it has no RoCE v2 GID: give its interface an IP address".into());
    }
    gids.truncate(MOST_GIDS);
    let is_wanted = |key: u16| {
        key & !FULL_MEMBER != 0
            && options.partition.is_none_or(|wanted| (wanted ^ key) & !FULL_MEMBER == 0)
    };
    let keys = (0..port.pkey_tbl_len).filter_map(|at| Some((at, device.partition(number, at)?)));
    let (partition_index, partition) =
        { keys }.find(|&(_, key)| is_wanted(key)).ok_or_else(|| {
            let wanted =
                options.partition.map_or("any partition".into(), |key| format!("{key:#06x}"));
            format!("it is no member of {wanted}: see `rdma-partition`")
        })?;
    let subnet = Subnet {
        lid: port.lid,
        manager: port.sm_lid,
        needs_route: port.flags & IBV_QPF_GRH_REQUIRED != 0,
    };
    let mtu = 256 << (port.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096) - IBV_MTU_256);
    let rate = format!("/sys/class/infiniband/{device_name}/ports/{number}/rate");
    let found = Found {
        device: device.clone(),
        number,
        card: RdmaPort {
            name,
            infiniband: (!is_ethernet).then_some(subnet),
            gids: gids.iter().map(|it| it.gid.0.into()).collect(),
            partition,
            mtu: options.mtu.map_or(mtu, |most| most.min(mtu)),
        },
        gid_indices: gids.iter().map(|it| it.gid_index as u8).collect(),
        partition_index,
        longest_message: port.max_msg_sz as usize,
        megabits: read_number::<f32>(rate).map_or(0, |gigabits| (gigabits * 1e3) as u32),
        is_near: is_near(device_name),
    };
    Ok(Some((place.unwrap_or(0), found)))
}

impl Survey {
    /// Looks at every device. One that cannot be opened keeps no other from being used.
    pub fn take(options: &Options) -> std::io::Result<Self> {
        let (mut ports, mut unusable) = (Vec::new(), Vec::new());
        Device::each(|name, open| {
            let mut device = open();
            let count = device.as_ref().map_or(1, |it| it.limits.phys_port_cnt);
            for number in 1..=count {
                if number > 1 {
                    // Each port has a context of its own, and so its own events and keys.
                    device = open();
                }
                match device.as_ref().map(|device| examine(device, name, number, options)) {
                    Ok(Ok(found)) => ports.extend(found),
                    Ok(Err(why)) => unusable.push((format!("{name}:{number}"), why)),
                    Err(error) => unusable.push((name.into(), error.to_string())),
                }
            }
        })?;
        ports.sort_by_cached_key(|(place, it): &(_, Found)| {
            (*place, std::cmp::Reverse(it.megabits), !it.is_near, it.card.name.clone())
        });
        Ok(Self { ports: ports.into_iter().map(|(_, found)| found).collect(), unusable })
    }

    /// Why no port is usable, if none is.
    pub fn lack(&self, options: &Options) -> Option<String> {
        let causes = self.unusable.iter().map(|(name, why)| format!("{name}: {why}"));
        self.ports.is_empty().then(|| match (&self.unusable[..], &options.ports[..]) {
            ([], []) => "this host has no RDMA device".into(),
            ([], names) => {
                format!("no RDMA device, port or interface is called {}", names.join(" or "))
            }
            _ => causes.collect::<Vec<_>>().join("; "),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gids_are_chosen_by_type_and_link_local_ones_come_last() {
        const ROCE_V1: u32 = 1;
        let table = [
            (1, 0, ROCE_V1, "fe80::1"),
            (1, 1, IBV_GID_TYPE_ROCE_V2, "fe80::1"),
            (1, 4, ROCE_V1, "::ffff:10.0.0.1"),
            (1, 5, IBV_GID_TYPE_ROCE_V2, "::ffff:10.0.0.1"),
            (1, 300, IBV_GID_TYPE_ROCE_V2, "::ffff:10.0.9.1"),
            (2, 0, IBV_GID_TYPE_IB, "fe80::2"),
        ]
        .map(|(port_num, gid_index, gid_type, gid)| {
            let gid = Gid(gid.parse::<Ipv6Addr>().unwrap().octets());
            ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 }
        });
        let indices = |number, is_ethernet| -> Vec<_> {
            usable_gids(&table, number, is_ethernet).iter().map(|it| it.gid_index).collect()
        };
        assert_eq!(
            (indices(1, true), indices(2, false), indices(2, true)),
            (vec![5, 1], vec![0], vec![])
        );
    }
}
