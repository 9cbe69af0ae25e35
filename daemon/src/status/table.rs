//! The status, for people.

use super::{JobView, RankView, View, printable};
use crate::ranges::ranges;
use comfy_table::Table;
use std::collections::BTreeMap;
use unisono_uapi::status::{
    Activity, GatewayReport, GroupReport, Health, Operation, Paths, Presence, Report, Stage,
};

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// Peers, grouped by the way to them.
fn lanes(report: &Report) -> String {
    let mut by_way = BTreeMap::<_, Vec<_>>::new();
    for peer in &report.peers {
        let way = match peer.presence {
            Presence::Present => peer.lanes.join("+"),
            Presence::Awaited => "awaited".into(),
            Presence::Gone => "gone".into(),
        };
        by_way.entry(way).or_default().push(peer.rank.0);
    }
    let group = |(way, mut ranks): (String, Vec<u32>)| {
        ranks.sort_unstable();
        format!("{way}:{}", ranges(ranks))
    };
    by_way.into_iter().map(group).collect::<Vec<_>>().join(" ")
}

fn describe(Operation { stage, peer, context, tag, bytes }: &Operation) -> String {
    let peer = peer.map_or("any rank".into(), |rank| format!("rank {rank}"));
    let tag = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
    let context = if context.0 == 0 { String::new() } else { format!(", context {context}") };
    let bytes = bytes.unwrap_or_default();
    let what = match stage {
        Stage::ReceiveUnmatched => format!("a message from {peer}"),
        Stage::Receiving => format!("the rest of {bytes} bytes from {peer}"),
        Stage::SendQueued => format!("room to send {bytes} bytes to {peer}"),
        Stage::SendUnmatched => format!("{peer} to receive {bytes} bytes"),
        Stage::Sending => format!("{peer} to take the rest of {bytes} bytes"),
    };
    format!("{what} ({tag}{context})")
}

fn describe_wait(group: &GroupReport) -> Option<String> {
    let mut awaited: Vec<_> = group.awaited.iter().map(|rank| rank.0).collect();
    awaited.sort_unstable();
    let whom =
        if awaited.is_empty() { "its module".into() } else { format!("rank {}", ranges(awaited)) };
    Some(format!("{whom} in {} (group {:x})", group.waiting_in.as_ref()?, group.id))
}

/// Each group that has run, as the first of its members in view has seen it.
fn groups(job: &JobView) -> String {
    let mut by_id = BTreeMap::new();
    for group in job.ranks.iter().filter_map(|rank| rank.report).flat_map(|report| &report.groups) {
        by_id.entry(group.id).or_insert(group);
    }
    by_id.retain(|_, group| group.paths != Paths::default());
    let row = |group: &&GroupReport| {
        let Paths { board, module, daemon, exchange, hosts } = group.paths;
        let paths = [
            ("board", board),
            ("module", module),
            ("daemon", daemon),
            ("exchange", exchange),
            ("hosts", hosts),
        ];
        let used =
            paths.iter().filter(|path| path.1 > 0).map(|(name, count)| format!("{name}:{count}"));
        [
            format!("{:x}", group.id),
            group.size.to_string(),
            used.collect::<Vec<_>>().join(" "),
            group.takeovers.to_string(),
        ]
    };
    let header = ["GROUP", "MEMBERS", "PATH:OPERATIONS", "TAKEOVERS"];
    if by_id.is_empty() { String::new() } else { table(header, by_id.values().map(row)) }
}

fn doing(report: &Report) -> String {
    let open = (report.operations.len() as u64).saturating_add(report.operations_unlisted);
    match (&report.activity, report.operations.first()) {
        (Activity::Joining, _) => "waiting in init for the other ranks".into(),
        (Activity::Messaging, _) => "messaging".into(),
        (Activity::Computing, None) => "computing".into(),
        (Activity::Computing, Some(_)) => format!("computing, with {open} unfinished"),
        (Activity::Waiting { quiet_ms }, first) => {
            let in_group = report.groups.first().and_then(describe_wait);
            let what = in_group.or(first.map(describe)).unwrap_or("its peers".into());
            let more = if open > 1 { format!(" and {} more", open - 1) } else { String::new() };
            format!("waiting {:.1} s for {what}{more}", *quiet_ms as f64 / 1e3)
        }
    }
}

fn rank_row(&RankView { rank, node, pid, report }: &RankView) -> [String; 6] {
    let [lanes, retransmits, doing] = match report {
        Some(report) => [lanes(report), report.packets.retransmits.to_string(), doing(report)],
        None => ["-", "-", "not answering: is it stopped?"].map(String::from),
    };
    [rank.to_string(), node.into(), pid.to_string(), lanes, retransmits, doing]
}

fn job(job: &JobView) -> String {
    let user = nix::unistd::User::from_uid(job.uid.into()).ok().flatten();
    let user = user.map_or_else(|| job.uid.to_string(), |user| user.name);
    let (name, seen, size) = (printable(&job.name), job.ranks.len(), job.size);
    let header = ["RANK", "NODE", "PID", "LANES:PEERS", "RETRANSMITS", "DOING"];
    let mut text = format!("\njob {name} of user {user}: {seen} of {size} ranks in view\n");
    text += &table(header, job.ranks.iter().map(rank_row));
    text += &groups(job);
    let mut notes = BTreeMap::<_, Vec<_>>::new();
    for (rank, report) in job.ranks.iter().filter_map(|it| Some((it.rank, it.report?))) {
        let shortfalls = report.queue.iter().flat_map(|queue| &queue.shortfalls).cloned();
        let without_xdp = report.without_xdp.iter().map(|why| format!("no xdp: {why}"));
        let rdma = report.rdma.iter().map(|rdma| {
            match (rdma.ports.join(", "), rdma.counters.rails_failed) {
                (ports, 0) => format!("RDMA on {ports}"),
                (ports, failed) => format!("RDMA on {ports}; rails failed: {failed}"),
            }
        });
        for note in shortfalls.chain(without_xdp).chain(rdma) {
            notes.entry(note).or_default().push(rank.0);
        }
    }
    for (note, ranks) in notes {
        text += &format!("rank {}: {}\n", ranges(ranks), printable(&note));
    }
    text
}

fn gateways(view: &View) -> String {
    let rows = view.nodes.iter().filter_map(|node| {
        let GatewayReport { datagrams, stream_bytes, connections, refused, queues } =
            node.gateway?;
        let [a, b, c, d] = [datagrams, stream_bytes, connections, refused].map(u64::to_string);
        Some([node.name.into(), a, b, c, d, queues.join(",")])
    });
    let header = ["GATEWAY", "DATAGRAMS", "STREAM BYTES", "CONNECTIONS", "REFUSED", "XDP ON"];
    if rows.clone().next().is_none() { String::new() } else { format!("\n{}", table(header, rows)) }
}

pub(super) fn render(view: &View) -> String {
    let rows = view.nodes.iter().map(|node| {
        let (daemon, is_heard) = match node.health {
            Health::Up => ("up", true),
            Health::NoDaemon => ("none", true),
            Health::Silent => ("silent", false),
            Health::Down => ("down", false),
        };
        let count = |count: usize| if is_heard { count.to_string() } else { "-".into() };
        let address = node.address.map_or("-".into(), |address| address.to_string());
        [node.name.into(), address, daemon.into(), count(node.ranks), count(node.queues as usize)]
    });
    let nodes = table(["NODE", "ADDRESS", "DAEMON", "RANKS", "XDP QUEUES"], rows);
    let jobs: String = view.jobs.iter().map(job).collect();
    nodes + &gateways(view) + if jobs.is_empty() { "\nno jobs\n" } else { &jobs }
}
