//! Notices a client that writes one key after another, and so waits for every wake-up on the way.

use std::time::Duration;

/// A lone writer's commits end at most this far apart. On a slower disk or network, wake-ups do not matter.
pub(super) const MAX_GAP: Duration = Duration::from_millis(2);
const MIN_STREAK: u32 = 8;

#[derive(Default)]
pub(super) struct LoneWriter {
    last_end: Duration,
    /// Grows while commits follow closely and none has to wait for another. One that does not fit only halves it,
    /// since a standby's commits come in between.
    streak: u32,
}

impl LoneWriter {
    /// Notes the end of a commit, and tells whether a lone writer's next one is to be expected.
    pub fn note_commit(&mut self, now: Duration, is_next_waiting: bool) -> bool {
        let fits = !is_next_waiting && now <= self.last_end + MAX_GAP;
        self.last_end = now;
        self.streak = if fits { (self.streak + 1).min(4 * MIN_STREAK) } else { self.streak / 2 };
        self.streak >= MIN_STREAK
    }
}

#[test]
fn only_commits_that_follow_closely_and_do_not_queue_are_a_lone_writers() {
    // The first hundred commits let the streak settle.
    let percent_expected = |gap: Duration, is_next_waiting: fn(u32) -> bool| {
        let mut writer = LoneWriter::default();
        let expected =
            (1..=200).map(|commit| writer.note_commit(gap * commit, is_next_waiting(commit)));
        expected.skip(100).filter(|&is_expected| is_expected).count()
    };
    assert_eq!(percent_expected(MAX_GAP, |_| false), 100);
    assert_eq!(percent_expected(MAX_GAP, |commit| commit % 10 == 0), 100);
    assert_eq!(percent_expected(MAX_GAP, |commit| commit % 3 == 0), 0);
    assert_eq!(percent_expected(2 * MAX_GAP, |_| false), 0);
}
