//! The queries that a client's link has been given a cursor for. They hold snapshots and memory, so they
//! must not wait minutes for a client that has died.

use std::collections::VecDeque;

use kruh_proto::{
    client::{Answer, Response},
    select::Cursor,
};
use parking_lot::Mutex;

use crate::protocol::NodeHandle;

pub struct OpenCursors {
    node: NodeHandle,
    latest: Mutex<VecDeque<Cursor>>,
}

impl OpenCursors {
    /// A node runs fewer queries than this, so the older ones have nearly all ended.
    const MAX: usize = 512;

    pub fn new(node: NodeHandle) -> Self {
        Self { node, latest: Mutex::default() }
    }

    pub fn note(&self, response: &Response) {
        let cursor = match &response.outcome {
            Ok(Answer::Page(page)) => page.session,
            Ok(Answer::Selected(page)) => page.next,
            Ok(Answer::Snapshot(cursor)) => Some(*cursor),
            _ => None,
        };
        let Some(cursor) = cursor else { return };
        let mut latest = self.latest.lock();
        latest.retain(|earlier| earlier.session != cursor.session);
        if latest.len() == Self::MAX {
            latest.pop_front();
        }
        latest.push_back(cursor);
    }
}

impl Drop for OpenCursors {
    fn drop(&mut self) {
        let cursors = self.latest.get_mut();
        self.node.with(|node| cursors.iter().for_each(|&cursor| node.lose_reader(cursor)));
    }
}
