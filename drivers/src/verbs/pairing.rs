//! Which ports of two ranks to join, and by which addresses. It does no I/O.
//!
//! Both ranks work it out from the same two cards, and get the same rails in the same order.
//! Whether a rail leads anywhere is learnt by trying it.

use super::Options;
use super::ibv::Path;
use super::ibv::sys::{Gid, ibv_ah_attr, ibv_global_route};
use super::survey::FULL_MEMBER;
use crate::Nanos;
use std::cmp::Reverse;
use std::net::Ipv6Addr;
use unisono_uapi::verbs::{MOST_GIDS, MOST_PORTS, RAILS, RdmaPort};

const HOP_LIMIT: u8 = 64;
/// A request is sent so many times, each with the timeout, before it fails.
const TRIES: Nanos = 7;
const TIMEOUT_UNIT: Nanos = 4096;
/// About 1 s. A longer timeout would only slow the repair of a lost packet.
const LONGEST_TIMEOUT: u32 = 18;

/// One of this rank's ports, and where it is to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    /// Indices into this rank's card.
    pub port: u8,
    pub gid: u8,
    their_gid: Ipv6Addr,
    their_lid: u16,
    is_routed: bool,
    mtu: u16,
}

/// How likely two ports are to reach each other, and by which of their GIDs.
fn affinity(a: &RdmaPort, b: &RdmaPort) -> Option<(u32, [usize; 2])> {
    // Two limited members of a partition may not talk.
    if (a.partition ^ b.partition) & !FULL_MEMBER != 0 || (a.partition | b.partition) < FULL_MEMBER
    {
        return None;
    }
    let score = |x: &Ipv6Addr, y: &Ipv6Addr| {
        let shared_bits = (x.to_bits() ^ y.to_bits()).leading_zeros();
        let kind = |it: &Ipv6Addr| (it.to_ipv4_mapped().is_some(), it.is_unicast_link_local());
        match (a.infiniband, b.infiniband) {
            // Separate fabrics often keep the default prefix, but seldom their manager's address.
            (Some(a), Some(b)) => {
                (shared_bits >= 64).then_some(200 + u32::from(a.manager == b.manager))
            }
            (None, None) if kind(x) != kind(y) => None,
            // All link-local addresses look alike, on whichever link.
            (None, None) => Some(if x.is_unicast_link_local() { 0 } else { 1 + shared_bits }),
            _ => None,
        }
    };
    let gids = |port: &RdmaPort| 0..port.gids.len().min(MOST_GIDS);
    let choices = gids(a).flat_map(|i| gids(b).map(move |j| [i, j]));
    let scored = choices.filter_map(|[i, j]| Some((score(&a.gids[i], &b.gids[j])?, [i, j])));
    scored.min_by_key(|&(score, _)| Reverse(score))
}

/// The rails to the owner of `theirs`, which share no port. `is_first` holds for one of the two.
pub fn pair_up(ours: &[RdmaPort], theirs: &[RdmaPort], is_first: bool) -> Vec<Pair> {
    let [a, b] = if is_first { [ours, theirs] } else { [theirs, ours] };
    let ports = |card: &[RdmaPort]| 0..card.len().min(MOST_PORTS);
    let choices = ports(a).flat_map(|i| ports(b).map(move |j| [i, j]));
    let mut choices: Vec<_> =
        choices.filter_map(|[i, j]| Some((affinity(&a[i], &b[j])?, [i, j]))).collect();
    choices.sort_by_key(|&((score, _), [i, j])| (Reverse(score), i.abs_diff(j), i));
    let mut chosen: Vec<([usize; 2], [usize; 2])> = Vec::new();
    for ((_, gids), [i, j]) in choices {
        if chosen.iter().all(|(ports, _)| ports[0] != i && ports[1] != j) {
            chosen.push(([i, j], gids));
        }
    }
    chosen.sort_by_key(|&([i, j], _)| (i + j, i));
    let (us, them) = (usize::from(!is_first), usize::from(is_first));
    let pair = |(ports, gids): ([usize; 2], [usize; 2])| {
        let (ours, theirs) = (&ours[ports[us]], &theirs[ports[them]]);
        Pair {
            port: ports[us] as u8,
            gid: gids[us] as u8,
            their_gid: theirs.gids[gids[them]],
            their_lid: theirs.infiniband.map_or(0, |it| it.lid),
            // RoCE is addressed by GID alone, and some InfiniBand ports ask for it: ibv_query_port(3).
            is_routed: [ours, theirs]
                .iter()
                .any(|it| it.infiniband.is_none_or(|it| it.needs_route)),
            mtu: ours.mtu.min(theirs.mtu),
        }
    };
    chosen.into_iter().take(RAILS).map(pair).collect()
}

impl Pair {
    /// The path from the port with this number, and the GID at this index of its table. A request
    /// that gets no answer fails within `patience`.
    pub fn path(&self, port_num: u8, sgid_index: u8, options: &Options, patience: Nanos) -> Path {
        let grh = ibv_global_route {
            dgid: Gid(self.their_gid.octets()),
            flow_label: 0,
            sgid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: options.traffic_class,
        };
        let address = ibv_ah_attr {
            grh: if self.is_routed { grh } else { Default::default() },
            dlid: self.their_lid,
            sl: options.service_level,
            is_global: self.is_routed.into(),
            port_num,
            ..Default::default()
        };
        // All tries fit in half the patience, as devices round a timeout up. 0 would mean for ever.
        let timeout = (patience / 2 / TRIES / TIMEOUT_UNIT).max(2).ilog2();
        Path { address, mtu: self.mtu, timeout: timeout.min(LONGEST_TIMEOUT) as u8 }
    }

    /// The peer's port, for people.
    pub fn destination(&self) -> String {
        match self.their_lid {
            0 => self.their_gid.to_canonical().to_string(),
            lid => format!("LID {lid}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use unisono_uapi::verbs::Subnet;

    fn roce(addresses: &str) -> RdmaPort {
        let gid = |it: &str| it.parse().or_else(|_| format!("::ffff:{it}").parse()).unwrap();
        let gids = addresses.split(' ').map(gid).collect();
        RdmaPort { name: String::new(), infiniband: None, gids, partition: 0xffff, mtu: 1024 }
    }

    fn infiniband(prefix: &str, lid: u16, manager: u16) -> RdmaPort {
        let infiniband = Some(Subnet { lid, manager, needs_route: false });
        RdmaPort { infiniband, mtu: 4096, ..roce(&format!("{prefix}::{lid}")) }
    }

    /// Each rail's two ends, after checking that both sides agree on them.
    fn rails(a: &[RdmaPort], b: &[RdmaPort]) -> Vec<String> {
        let (there, back) = (pair_up(a, b, true), pair_up(b, a, false));
        assert_eq!(there.len(), back.len());
        let describe = |(there, back): (&Pair, &Pair)| {
            assert_eq!(a[there.port as usize].gids[there.gid as usize], back.their_gid);
            assert_eq!(b[back.port as usize].gids[back.gid as usize], there.their_gid);
            format!("{} to {}", back.destination(), there.destination())
        };
        there.iter().zip(&back).map(describe).collect()
    }

    #[test]
    fn roce_ports_pair_by_subnet_in_whatever_order_they_are_listed() {
        let a = [roce("10.0.1.1 fe80::1"), roce("192.168.0.1 10.0.2.1"), roce("10.0.3.1")];
        let b = [roce("10.0.2.9"), roce("2001:db8::9 10.0.1.9 fe80::9"), roce("10.0.3.9")];
        assert_eq!(rails(&a, &b), ["10.0.1.1 to 10.0.1.9", "10.0.2.1 to 10.0.2.9"]);
        assert_eq!(rails(&a[..1], &[roce("2001:db8::9 fe80::9")]), ["fe80::1 to fe80::9"]);
        assert!(rails(&a[1..], &[roce("2001:db8::9")]).is_empty());
    }

    #[test]
    fn infiniband_ports_pair_within_a_subnet_and_a_partition() {
        let a = [infiniband("fe80", 1, 100), infiniband("fe80", 2, 200), roce("10.0.0.1")];
        let b = [infiniband("fe80", 3, 200), infiniband("fe80", 4, 100)];
        assert_eq!(rails(&a, &b), ["LID 1 to LID 4", "LID 2 to LID 3"]);
        assert!(rails(&a, &[infiniband("fec0", 5, 100)]).is_empty());
        let member = |partition| [RdmaPort { partition, ..a[0].clone() }];
        for (ours, theirs, count) in [(0x8001, 0x0001, 1), (0x0001, 0x0001, 0), (0x8001, 0x8002, 0)]
        {
            assert_eq!(rails(&member(ours), &member(theirs)).len(), count);
        }
    }

    #[test]
    fn a_path_has_the_smaller_mtu_and_a_route_header_only_where_one_is_needed() {
        let options = Options { service_level: 3, traffic_class: 106, ..Options::default() };
        let path = |a, b| pair_up(&[a], &[b], true)[0].path(2, 5, &options, 10_000_000_000);
        let plain = infiniband("fe80", 1, 9);
        let Path { address, mtu, timeout } =
            path(plain.clone(), RdmaPort { mtu: 2048, ..infiniband("fe80", 7, 9) });
        assert_eq!((address.dlid, address.sl, address.is_global, address.port_num), (7, 3, 0, 2));
        assert!(
            mtu == 2048
                && (1_000_000_000..=5_000_000_000).contains(&((TRIES * TIMEOUT_UNIT) << timeout))
        );
        let routed = Some(Subnet { lid: 7, manager: 9, needs_route: true });
        assert_eq!(
            path(plain.clone(), RdmaPort { infiniband: routed, ..plain }).address.is_global,
            1
        );
        let ibv_ah_attr { grh, is_global, .. } = path(roce("10.0.0.1"), roce("10.0.0.2")).address;
        assert_eq!((is_global, grh.sgid_index, grh.traffic_class, grh.dgid.0[15]), (1, 5, 106, 2));
    }
}
