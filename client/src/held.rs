//! An answer that one node holds while its pages are read.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    client::Operation,
    select::{Cursor, Request},
};

use crate::session::{Node, Session};

/// A node that does not hear of the end drops the answer by itself, only later.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it tells the node that the rest is not wanted.
#[derive(Debug)]
pub(crate) struct HeldAnswer {
    session: Arc<Session>,
    /// The node that the next page must come from, and its name for that page.
    place: Option<(Node, Cursor)>,
}

impl HeldAnswer {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, place: None }
    }

    pub fn node(&self) -> Option<&Node> {
        self.place.as_ref().map(|(node, _)| node)
    }

    /// Notes the node that gave a page, and what it holds now, if anything.
    pub fn update(&mut self, node: Node, next: Option<Cursor>) {
        self.place = next.map(|cursor| (node, cursor));
    }

    pub async fn close(&mut self) {
        if let Some((node, cursor)) = self.place.take() {
            close(self.session.clone(), node, cursor).await;
        }
    }
}

impl Drop for HeldAnswer {
    fn drop(&mut self) {
        if let Some((node, cursor)) = self.place.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(close(self.session.clone(), node, cursor));
        }
    }
}

async fn close(session: Arc<Session>, node: Node, cursor: Cursor) {
    let request = session.request_at(Some(&node), Operation::Select(Request::Close(cursor)));
    let _ = tokio::time::timeout(CLOSE_TIMEOUT, request).await;
}
