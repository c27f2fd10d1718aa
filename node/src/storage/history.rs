//! Which states this data directory has been through.
//!
//! A count of commits alone would not tell: a restored copy that has run for a while reaches the
//! same counts by other commits. So each start of the process begins a timeline with a random
//! name, and the history lists where each timeline ended.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use kruh_proto::Progress;

use super::{Changes, Stored, layout};
use crate::platform::Disk;

/// Bounds the list, for a node that is started over and over.
const MAX_EARLIER_STARTS: usize = 1024;

pub(crate) struct History {
    /// The oldest start comes first.
    earlier_starts: Vec<Progress>,
    incarnation: u64,
    /// Only the commits that are on disk count.
    commits: AtomicU64,
}

impl History {
    /// The history of a node that stores nothing.
    pub fn empty(incarnation: u64) -> Self {
        Self { earlier_starts: Vec::new(), incarnation, commits: 0.into() }
    }

    /// Ends the timeline of the last start, and stores the beginning of the timeline `incarnation`.
    pub fn begin(disk: &dyn Disk, incarnation: u64) -> io::Result<Self> {
        let view = disk.view();
        let last: Option<Progress> = layout::read(&view, layout::PROGRESS)?;
        let mut earlier_starts: Vec<Progress> =
            layout::read(&view, layout::EARLIER_STARTS)?.unwrap_or_default();
        earlier_starts.extend(last);
        earlier_starts.drain(..earlier_starts.len().saturating_sub(MAX_EARLIER_STARTS));

        let commits = last.map_or(0, |last| last.commits).into();
        let history = Self { earlier_starts, incarnation, commits };
        let mut changes = history.next_commit();
        let encoded = history.earlier_starts.to_stored();
        changes.set(layout::EARLIER_STARTS.to_vec(), Some(encoded));
        disk.commit(changes.into())?;
        history.count_commit();
        Ok(history)
    }

    pub fn progress(&self) -> Progress {
        Progress { incarnation: self.incarnation, commits: self.commits.load(Ordering::Relaxed) }
    }

    /// The progress that the next commit must also store. Only one such commit may be under way.
    pub fn next_commit(&self) -> Changes {
        let mut next = self.progress();
        next.commits += 1;
        Changes::of(layout::PROGRESS, next.to_stored())
    }

    /// Call this once the commit with [`Self::next_commit`] is durable.
    pub fn count_commit(&self) {
        self.commits.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether this directory has been at `progress`, as far as it can tell.
    pub fn includes(&self, progress: Progress) -> bool {
        let current = self.progress();
        let mut starts = std::iter::once(&current).chain(self.earlier_starts.iter().rev());
        match starts.find(|start| start.incarnation == progress.incarnation) {
            Some(start) => progress.commits <= start.commits,
            None => {
                let has_forgotten_some = self.earlier_starts.len() == MAX_EARLIER_STARTS;
                has_forgotten_some && progress.commits < self.earlier_starts[0].commits
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::MemoryDisk;

    fn run(disk: &MemoryDisk, incarnation: u64, commits: usize) -> History {
        let history = History::begin(disk, incarnation).unwrap();
        for _ in 0..commits {
            disk.commit(history.next_commit().into()).unwrap();
            history.count_commit();
        }
        history
    }

    #[test]
    fn a_copy_lacks_what_came_after_it_however_far_it_runs_itself() {
        let original = MemoryDisk::default();
        let copy = MemoryDisk::default();
        let at_copy = run(&copy, 1, 3).progress();
        let same_start = run(&original, 1, 4).progress();
        let next_start = run(&original, 2, 0).progress();

        let original = run(&original, 3, 0);
        let copy = run(&copy, 4, 100);
        assert!([at_copy, same_start, next_start].iter().all(|&seen| original.includes(seen)));
        assert!(copy.includes(at_copy));
        assert!(!copy.includes(same_start));
        assert!(!copy.includes(next_start));
    }

    #[test]
    fn a_start_that_has_dropped_off_the_list_raises_no_alarm() {
        let disk = MemoryDisk::default();
        let first = run(&disk, 0, 1).progress();
        let starts = 1..=MAX_EARLIER_STARTS as u64 + 1;
        let last = starts.map(|incarnation| run(&disk, incarnation, 0)).last().unwrap();
        assert!(last.includes(first));
        assert!(!last.includes(Progress { incarnation: u64::MAX, ..last.progress() }));
    }
}
