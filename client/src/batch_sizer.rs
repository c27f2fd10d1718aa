//! How many records go into one batch. Each batch must end within the timeout, and a row in a table
//! with many indexes takes a hundred times as long as one without.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use kruh_proto::limits;

const FIRST_RECORDS: usize = 1024;
const MIN_RECORDS: usize = 16;
/// This leaves room for a batch to take a small rest with it.
const MAX_RECORDS: usize = limits::BULK_RECORDS / 5 * 4;

pub(crate) struct BatchSizer(AtomicUsize);

impl Default for BatchSizer {
    fn default() -> Self {
        Self(FIRST_RECORDS.into())
    }
}

impl BatchSizer {
    fn records(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// The size of each of the next `batches`, when so many records are `left`. A small rest goes with them, since a
    /// request of its own would write most leaves of an index once more.
    pub fn next_records(&self, batches: usize, left: usize) -> usize {
        let (records, even) = (self.records(), left.div_ceil(batches).max(1));
        if even <= records + records / 4 { even } else { records }
    }

    /// Aims at a fifth of the timeout, and grows to no more than twice the last batch.
    pub fn learn(&self, records: usize, took: Duration, timeout: Duration) {
        let fitting = (records as f64 * timeout.div_duration_f64(5 * took)) as usize;
        // A batch that was small and quick says nothing of a large one.
        let next =
            if fitting < records { fitting } else { fitting.min(2 * records).max(self.records()) };
        self.0.store(next.clamp(MIN_RECORDS, MAX_RECORDS), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_grow_while_they_are_quick_and_shrink_when_they_are_slow() {
        let batch_sizer = BatchSizer::default();
        let timeout = Duration::from_secs(10);
        let after = |records, millis| {
            batch_sizer.learn(records, Duration::from_millis(millis), timeout);
            batch_sizer.records()
        };
        assert_eq!(
            [after(1024, 10), after(3, 1), after(2048, 8000), after(512, 0)],
            [2048, 2048, 512, 1024]
        );
        assert_eq!([2560, 2561].map(|left| batch_sizer.next_records(2, left)), [1280, 1024]);
    }
}
