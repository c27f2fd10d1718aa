//! Whoever the guard has let in, and what a handler does on their behalf.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use kruh_proto::{
    Error,
    access::TokenId,
    client::{Answer, Operation, Request},
    link::{Budget, Share},
};

use crate::{protocol::NodeHandle, shared::Shared};

#[derive(Clone)]
pub struct Visitor {
    pub shared: Arc<Shared>,
    /// `None` only in a cluster without a secret.
    pub token: Option<TokenId>,
    pub budget: Budget,
}

pub fn node(shared: &Shared) -> Result<&NodeHandle, Error> {
    shared.node().map_err(|why| Error::unavailable(format!("this node does not serve: {why}")))
}

impl Visitor {
    /// Ends a query whose answer nobody reads any more.
    pub fn close_session(&self, cursor: kruh_proto::select::Cursor, timeout: Duration) {
        let visitor = self.clone();
        let close = Operation::Select(kruh_proto::select::Request::Close(cursor));
        tokio::spawn(async move { visitor.ask(close, timeout).await });
    }

    pub async fn ask(&self, operation: Operation, timeout: Duration) -> Result<Answer, Error> {
        let request = Request { timeout_ms: timeout.as_millis() as u64, operation };
        let token = self.token;
        node(&self.shared)?.spawn(move |node| node.serve_client(request, token)).await.outcome
    }

    /// Counts `bytes` against the budget for as long as any part of them is in memory.
    pub fn charged(&self, bytes: Bytes) -> Result<Bytes, Error> {
        struct Charged(Bytes, #[expect(dead_code, reason = "only held")] Share);

        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        let share = self.take_share(bytes.len())?;
        Ok(Bytes::from_owner(Charged(bytes, share)))
    }

    pub fn take_share(&self, bytes: usize) -> Result<Share, Error> {
        let share = self.budget.take_alone(bytes);
        share.ok_or_else(|| Error::unavailable("this node is overloaded"))
    }
}
