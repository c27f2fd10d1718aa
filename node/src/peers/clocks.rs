//! The cluster's time of day: the median of this node's clock and those of its close peers.
//!
//! Among three or more clocks, one that is wrong cannot move the median. Among an even number there
//! are two medians, and each caller takes the one that errs on its safe side. A peer's clock is
//! read by heartbeats as in Cristian's algorithm (1989), and kept as an offset from this node's.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kruh_proto::{Expiry, Id, limits};
use kruh_types::text::format_duration;

/// Clocks that differ by more are reported, and one that moves by more at once has jumped.
const TOLERANCE_MS: u64 = 1000;
/// The clock is read on every tick, so after a longer gap the process has been suspended.
const MAX_GAP: Duration = Duration::from_secs(5);

/// Bounds on the time of day, in Unix time. The bounds are equal while most clocks agree.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ClusterTime {
    pub earliest_ms: u64,
    pub latest_ms: u64,
}

impl ClusterTime {
    /// The moment of `expiry`, unless that has certainly passed. Uncertainty about the time only
    /// makes a key live longer.
    pub fn moment_of(self, expiry: Expiry) -> Option<u64> {
        let at_ms = match expiry {
            Expiry::AfterMs(ttl_ms) => self.latest_ms.saturating_add(ttl_ms),
            Expiry::AtMs(at_ms) => at_ms,
        };
        (at_ms > self.earliest_ms).then_some(at_ms.min(limits::LATEST_UNIX_MS))
    }

    pub fn is_in_doubt(self) -> bool {
        self.latest_ms - self.earliest_ms > TOLERANCE_MS
    }
}

#[derive(Default)]
pub(super) struct Clocks {
    readings: BTreeMap<Id, Reading>,
    /// By how much the offsets have changed, in all.
    drift_ms: u64,
    /// The monotonic time and the time of day at the last [`Self::observe`].
    last_observed: Option<(Duration, u64)>,
    has_jumped: bool,
    /// The nodes whose clocks the log has called wrong, which may include this one.
    pub reported: BTreeSet<Id>,
}

struct Reading {
    /// How far the peer's clock is ahead of this node's.
    offset_ms: i64,
    /// [`Clocks::drift_ms`] when the offset was measured.
    drift_ms: u64,
}

impl Clocks {
    /// Reads this node's own clocks. Call this before any other method. If this node's clock has
    /// jumped, all offsets are void.
    pub fn observe(&mut self, now: Duration, own_ms: u64) {
        let Some((then, then_ms)) = self.last_observed.replace((now, own_ms)) else { return };
        let gap = now.saturating_sub(then);
        let expected_ms = then_ms.saturating_add(gap.as_millis() as u64);
        if gap > MAX_GAP || own_ms.abs_diff(expected_ms) > TOLERANCE_MS {
            self.readings.clear();
            self.has_jumped = true;
        }
    }

    /// Whether the offsets have been dropped since the last call.
    pub fn take_jump(&mut self) -> bool {
        std::mem::take(&mut self.has_jumped)
    }

    /// The peer read `peer_ms` at some moment of a round trip that has just ended. The offset moves
    /// only as far as that proves it wrong, so clocks that agree have none, however slow the link.
    pub fn measure(&mut self, peer: Id, peer_ms: u64, round_trip: Duration) {
        let min_ms = self.ahead_of_own(peer_ms);
        let max_ms = min_ms.saturating_add(round_trip.as_millis() as i64 + 1);
        let last_ms = self.offset_ms(peer);
        let offset_ms = last_ms.unwrap_or(0).clamp(min_ms, max_ms);
        if let Some(last_ms) = last_ms {
            self.drift_ms = self.drift_ms.saturating_add(last_ms.abs_diff(offset_ms));
        }
        self.readings.insert(peer, Reading { offset_ms, drift_ms: self.drift_ms });
    }

    /// Whether other offsets have changed since the peer's was read. This node's own clock may be
    /// the one that drifts, and the old offset would then give it a second vote.
    pub fn is_outdated(&self, peer: Id) -> bool {
        let reading = self.readings.get(&peer);
        reading.is_some_and(|reading| self.drift_ms - reading.drift_ms > TOLERANCE_MS / 2)
    }

    /// Whether a time that a peer has sent of its own accord fits its offset.
    pub fn fits(&self, peer: Id, peer_ms: u64) -> bool {
        self.offset_ms(peer)
            .is_some_and(|offset_ms| offset_ms.abs_diff(self.ahead_of_own(peer_ms)) <= TOLERANCE_MS)
    }

    pub fn offset_ms(&self, peer: Id) -> Option<i64> {
        self.readings.get(&peer).map(|reading| reading.offset_ms)
    }

    /// Whether no peer's clock differs enough from this node's for any two to be reported.
    pub fn all_agree(&self) -> bool {
        self.readings.values().all(|reading| reading.offset_ms.unsigned_abs() <= TOLERANCE_MS / 2)
    }

    pub fn forget(&mut self, peer: Id) {
        self.readings.remove(&peer);
        self.reported.remove(&peer);
    }

    /// The time by this node's clock and those that have these offsets.
    pub fn time(&self, peers_offsets_ms: &[i64]) -> ClusterTime {
        let (lower_ms, upper_ms) = medians([peers_offsets_ms, &[0]].concat());
        ClusterTime {
            earliest_ms: self.own_ms().saturating_add_signed(lower_ms),
            latest_ms: self.own_ms().saturating_add_signed(upper_ms),
        }
    }

    fn own_ms(&self) -> u64 {
        self.last_observed.map_or(0, |(_, own_ms)| own_ms)
    }

    fn ahead_of_own(&self, peer_ms: u64) -> i64 {
        let bounded = |unix_ms: u64| unix_ms.min(limits::LATEST_UNIX_MS) as i64;
        bounded(peer_ms) - bounded(self.own_ms())
    }
}

/// How far the clock with `offset_ms` is ahead of the nearest median of the others.
pub(super) fn error_ms(offset_ms: i64, others_ms: Vec<i64>) -> i64 {
    if others_ms.is_empty() {
        return 0;
    }
    let (lower_ms, upper_ms) = medians(others_ms);
    offset_ms - offset_ms.clamp(lower_ms, upper_ms)
}

/// A phrase such as "2h ahead of", or `None` if the error is too small to matter.
pub(crate) fn describe_clock_error(error_ms: i64) -> Option<String> {
    if error_ms.unsigned_abs() <= TOLERANCE_MS {
        return None;
    }
    let rounded = Duration::from_secs((error_ms.unsigned_abs() + 500) / 1000);
    let side = if error_ms > 0 { "ahead of" } else { "behind" };
    Some(format!("{} {side}", format_duration(rounded)))
}

fn medians(mut values: Vec<i64>) -> (i64, i64) {
    values.sort_unstable();
    (values[(values.len() - 1) / 2], values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON_MS: u64 = 1_800_000_000_000;
    const DAY_MS: i64 = 86_400_000;

    fn at_noon() -> Clocks {
        let mut clocks = Clocks::default();
        clocks.observe(Duration::ZERO, NOON_MS);
        clocks
    }

    #[test]
    fn one_wrong_clock_moves_no_median_and_two_that_disagree_leave_a_doubt() {
        let clocks = at_noon();
        let noon = ClusterTime { earliest_ms: NOON_MS, latest_ms: NOON_MS };
        assert_eq!(clocks.time(&[DAY_MS, 0]), noon);
        assert_eq!(clocks.time(&[0, -DAY_MS, 0]), noon);
        assert_eq!(clocks.time(&[DAY_MS, DAY_MS]).earliest_ms, NOON_MS + DAY_MS as u64);
        assert_eq!(
            clocks.time(&[DAY_MS]),
            ClusterTime { latest_ms: NOON_MS + DAY_MS as u64, ..noon }
        );
    }

    #[test]
    fn a_slow_answer_makes_no_offset_and_spoils_none() {
        let mut clocks = at_noon();
        let peer = Id::ZERO;
        let slow = Duration::from_secs(3);
        clocks.measure(peer, NOON_MS - 2900, slow);
        assert_eq!(clocks.offset_ms(peer), Some(0));
        clocks.measure(peer, NOON_MS + 5000, Duration::ZERO);
        clocks.measure(peer, NOON_MS + 5000 - 2900, slow);
        assert_eq!(clocks.offset_ms(peer), Some(5000));
        clocks.measure(peer, u64::MAX, slow);
        assert!(clocks.offset_ms(peer) > Some(DAY_MS));
    }

    #[test]
    fn a_jump_of_either_of_its_own_clocks_voids_the_offsets() {
        let hour = Duration::from_secs(3600);
        for (now, own_ms) in
            [(Duration::ZERO, NOON_MS - 2000), (hour, NOON_MS), (hour, NOON_MS + 3_600_000)]
        {
            let mut clocks = at_noon();
            clocks.measure(Id::ZERO, NOON_MS, Duration::ZERO);
            clocks.observe(now, own_ms);
            assert_eq!((clocks.offset_ms(Id::ZERO), clocks.take_jump()), (None, true));
        }
    }
}
