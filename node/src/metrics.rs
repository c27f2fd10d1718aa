//! What a node counts for Prometheus.

use std::time::Duration;

use kruh_proto::ErrorKind;
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

type Labels<const N: usize> = [(&'static str, &'static str); N];

const SECONDS: [f64; 14] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
const HOPS: [f64; 9] = [0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0];

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels<2>, Counter>,
    /// Unlike a series of `requests` it exists from the start, so a rate shows the first failure.
    failures: Counter,
    request_seconds: Family<Labels<1>, Histogram>,
    pub(crate) lookup_hops: Histogram,
    pub(crate) commit_seconds: Histogram,
    pub(crate) takeovers: Counter,
    pub(crate) hand_overs: Counter,
    pub(crate) shard_changes: Counter,
    pub(crate) repairs: Counter,
    pub(crate) repaired_records: Counter,
    pub(crate) expired_keys: Counter,
    pub(crate) retried_transactions: Counter,
    pub(crate) lapsed_holds: Counter,
    pub(crate) pinned_snapshots: Gauge,
    pub(crate) ready: Gauge,
    pub(crate) records: Gauge,
    pub(crate) shards_held: Gauge,
    pub(crate) shards_kept: Gauge,
    pub(crate) shards_without_majority: Gauge,
    pub(crate) replicas_lacking: Gauge,
    pub(crate) peers_down: Gauge,
    pub(crate) watches: Gauge,
    pub(crate) scrubbed_bytes: Counter,
    pub(crate) disk_damaged: Gauge,
    pub disk_mended_timestamp_seconds: Gauge,
    pub disk_used_bytes: Gauge,
    pub disk_free_bytes: Gauge,
}

fn add<M: Metric + Clone>(registry: &mut Registry, metric: M, name: &str, help: &str) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("kruh");
        let build = Family::<Labels<1>, Gauge>::default();
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        registry.register("build_info", "The release that this node runs", build);
        let r = &mut registry;
        let counter = |r: &mut _, name, help| add(r, Counter::default(), name, help);
        let gauge = |r: &mut _, name, help| add(r, Gauge::default(), name, help);
        let seconds = || Histogram::new(SECONDS);
        Self {
            requests: add(r, Family::default(), "requests", "Clients' requests to this node"),
            failures: counter(r, "request_failures", "Requests that the cluster could not serve"),
            request_seconds: add(
                r,
                Family::new_with_constructor(seconds as fn() -> _),
                "request_duration_seconds",
                "From a client's request to its answer",
            ),
            lookup_hops: add(r, Histogram::new(HOPS), "lookup_hops", "Hops of lookups begun here"),
            commit_seconds: add(r, seconds(), "commit_duration_seconds", "Synced group commits"),
            takeovers: counter(r, "takeovers", "Times that this node became a shard's keeper"),
            hand_overs: counter(r, "hand_overs", "Shards that it gave to a member that kept fewer"),
            shard_changes: counter(r, "shard_changes", "Moves and splits that it began as keeper"),
            repairs: counter(r, "repairs", "Replicas that it found to differ from its own"),
            repaired_records: counter(r, "repaired_records", "Records that it sent to those"),
            expired_keys: counter(r, "expired_keys", "Keys that it deleted at their expiry"),
            retried_transactions: counter(
                r,
                "retried_transactions",
                "Times that it began a transaction's locking again",
            ),
            lapsed_holds: counter(
                r,
                "lapsed_holds",
                "Snapshots that it gave up so that writes could go on",
            ),
            pinned_snapshots: gauge(
                r,
                "pinned_snapshots",
                "Snapshots of which it keeps a part for readers",
            ),
            ready: gauge(r, "ready", "1 while /readyz answers 200"),
            records: gauge(r, "records", "Copies of users' records that it holds"),
            shards_held: gauge(r, "shards_held", "Shards of which it holds a replica"),
            shards_kept: gauge(r, "shards_kept", "Shards of which it is the keeper"),
            shards_without_majority: gauge(
                r,
                "shards_without_majority",
                "Shards that it holds and of which it finds too few members up",
            ),
            replicas_lacking: gauge(
                r,
                "replicas_lacking",
                "Replicas that are missing, down or behind in the shards that it keeps",
            ),
            peers_down: gauge(r, "peers_down", "Nodes that share a shard with it and are down"),
            watches: gauge(r, "watches", "Watches that have polled it lately"),
            scrubbed_bytes: counter(r, "scrubbed_bytes", "What its scrubs have read and checked"),
            disk_damaged: gauge(r, "disk_damaged", "1 while it has damage in its files"),
            disk_mended_timestamp_seconds: gauge(
                r,
                "disk_mended_timestamp_seconds",
                "When a damaged store in its data directory was last set aside, or 0",
            ),
            disk_used_bytes: gauge(r, "disk_used_bytes", "The space that its data directory takes"),
            disk_free_bytes: gauge(r, "disk_free_bytes", "Free space on its store's disk"),
            registry,
        }
    }
}

impl Metrics {
    /// In OpenMetrics' text format.
    pub fn to_text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }

    pub(crate) fn count_requests(
        &self,
        operation: &'static str,
        failure: Option<ErrorKind>,
        took: Duration,
        count: usize,
    ) {
        if count == 0 {
            return;
        }
        let outcome = match failure {
            None => "ok",
            Some(ErrorKind::ConditionFailed) => "condition_failed",
            Some(ErrorKind::Unavailable) => "unavailable",
            Some(ErrorKind::OutcomeUnknown) => "outcome_unknown",
            Some(ErrorKind::Denied) => "not_allowed",
            Some(_) => "invalid",
        };
        if let Some(ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) = failure {
            self.failures.inc_by(count as u64);
        }
        let operation = ("operation", operation);
        self.requests.get_or_create(&[operation, ("outcome", outcome)]).inc_by(count as u64);
        let seconds = self.request_seconds.get_or_create(&[operation]);
        (0..count).for_each(|_| seconds.observe(took.as_secs_f64()));
    }
}
