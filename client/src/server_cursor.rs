//! A server-side cursor: the answer that one node holds while its pages are read.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    client::Operation,
    select::{Cursor, Request},
};

use crate::session::{Node, Session};

/// A node that does not hear of the end drops the answer by itself, only later.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping the cursor tells the node that the rest is not wanted.
#[derive(Debug)]
pub(crate) struct ServerCursor {
    session: Arc<Session>,
    /// The node that the next page must come from, and that node's name for the page.
    next_page: Option<(Node, Cursor)>,
}

impl ServerCursor {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, next_page: None }
    }

    pub fn node(&self) -> Option<&Node> {
        self.next_page.as_ref().map(|(node, _)| node)
    }

    /// Notes the node that gave a page, and what it holds now, if anything.
    pub fn update(&mut self, node: Node, next: Option<Cursor>) {
        self.next_page = next.map(|cursor| (node, cursor));
    }

    pub async fn close(&mut self) {
        if let Some((node, cursor)) = self.next_page.take() {
            close(self.session.clone(), node, cursor).await;
        }
    }
}

impl Drop for ServerCursor {
    fn drop(&mut self) {
        if let Some((node, cursor)) = self.next_page.take()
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
