//! A node's status as Prometheus metrics.

use super::job_label;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use std::sync::atomic::AtomicU64;
use unisono_uapi::status::{Activity, NodeStatus, Presence, RankStatus, Report};
use unisono_uapi::verbs::RdmaCounters;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help, and how to read it.
type Metric<Of, Value> = (&'static str, &'static str, fn(&Of) -> Value);

const COUNTERS: [Metric<Report, u64>; 9] = [
    ("packets_sent", "Datagrams that the rank has sent", |it| it.packets.sent),
    ("packets_received", "Authentic datagrams that it has received", |it| it.packets.received),
    ("packets_received_by_xdp", "Datagrams that came through AF_XDP", |it| {
        it.packets.received_by_xdp
    }),
    ("packets_rejected", "Datagrams that were malformed, foreign or replayed", |it| {
        it.packets.rejected
    }),
    ("retransmits", "Segments that it has sent again", |it| it.packets.retransmits),
    ("rdma_posts", "Its posts to RDMA send queues", |it| rdma(it).posts),
    ("rdma_read_bytes", "Payload that it has read by RDMA", |it| rdma(it).bytes_read),
    ("rdma_registrations", "Memory regions that it has registered", |it| rdma(it).registrations),
    ("rdma_rails_failed", "Its RDMA rails that have failed", |it| rdma(it).rails_failed),
];

const GAUGES: [Metric<Report, f64>; 3] = [
    ("stalled_seconds", "How long the rank has waited with nothing moving", |it| {
        match it.activity {
            Activity::Waiting { quiet_ms } => quiet_ms as f64 / 1e3,
            _ => 0.0,
        }
    }),
    ("operations", "Its unfinished sends and receives", |it| {
        it.operations.len() as f64 + it.operations_unlisted as f64
    }),
    ("peers_absent", "Its peers that have not come, or have gone", |it| {
        it.peers.iter().filter(|peer| peer.presence != Presence::Present).count() as f64
    }),
];

fn rdma(report: &Report) -> RdmaCounters {
    report.rdma.as_ref().map(|rdma| rdma.counters).unwrap_or_default()
}

/// Prometheus keeps the label `job` for itself.
fn labels(rank: &RankStatus) -> Labels {
    let (uid, number) = (rank.uid.to_string(), rank.place.rank.to_string());
    vec![("uid", uid), ("job_name", job_label(rank)), ("rank", number)]
}

pub fn render(node: &NodeStatus) -> String {
    let mut registry = Registry::with_prefix("unisono");
    let queues = Gauge::<i64>::default();
    queues.set(node.queues.into());
    registry.register("xdp_queues", "AF_XDP sockets that are lent", queues);
    let refusals = Family::<Labels, Counter>::default();
    for (reason, count) in &node.refusals {
        refusals.get_or_create(&vec![("reason", reason.clone())]).inc_by(*count);
    }
    registry.register("refusals", "Clients and daemons refused", refusals);

    for (name, help, count) in node.gateway.iter().flat_map(|it| {
        [
            ("gateway_datagrams", "Datagrams that the gateway has passed on", it.datagrams),
            (
                "gateway_stream_bytes",
                "Bytes that it has passed between connections",
                it.stream_bytes,
            ),
            (
                "gateway_refused",
                "Datagrams and connections that it had no route or room for",
                it.refused,
            ),
        ]
    }) {
        let counter = Counter::<u64>::default();
        counter.inc_by(count);
        registry.register(name, help, counter);
    }

    let of_ranks = registry.sub_registry_with_prefix("rank");
    let answering = Family::<Labels, Gauge>::default();
    for rank in &node.ranks {
        answering.get_or_create(&labels(rank)).set(rank.report.is_some().into());
    }
    of_ranks.register("answering", "Whether the rank answered this survey", answering);
    let reports =
        || node.ranks.iter().filter_map(|rank| Some((labels(rank), rank.report.as_ref()?)));
    for (name, help, read) in COUNTERS {
        let family = Family::<Labels, Counter>::default();
        for (labels, report) in reports() {
            family.get_or_create(&labels).inc_by(read(report));
        }
        of_ranks.register(name, help, family);
    }
    for (name, help, read) in GAUGES {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, report) in reports() {
            family.get_or_create(&labels).set(read(report));
        }
        of_ranks.register(name, help, family);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("a string takes any text");
    text
}
