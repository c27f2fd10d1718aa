//! Whoever HTTP or the Redis door has let in, and what is done on their behalf.

use std::{fmt::Display, sync::Arc, time::Duration};

use bytes::Bytes;

use kruh_proto::{
    Error,
    access::{Role, TokenId},
    client::{Answer, Operation, Request},
    link::{Budget, Secret, Share, Token},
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
    /// A visitor without a token, whose requests count against the budget that HTTP and the Redis door share.
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { budget: shared.door_budget.clone(), shared, token: None }
    }

    /// The same visitor with the token in `text`, if that is valid.
    pub async fn with_token(
        &self,
        secret: &Secret,
        text: &str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let token: Token = text.parse().map_err(|cause| self.refuse(cause))?;
        if !secret.has_made(&token) {
            return Err(self.refuse("the token was not made with this cluster's secret"));
        }
        let visitor = Self { token: Some(token.id()), ..self.clone() };
        visitor.check_role(Role::Read, timeout).await?;
        Ok(visitor)
    }

    /// The error for a visitor without a valid token. The refusal is logged.
    pub fn refuse(&self, cause: impl Display) -> Error {
        let error = Error::denied(cause);
        if let Ok(node) = self.shared.node() {
            node.with(|node| node.note_refusal(&error));
        }
        error
    }

    /// Fails unless the visitor's token is still valid, and has at least the role `needed`.
    pub async fn check_role(&self, needed: Role, timeout: Duration) -> Result<(), Error> {
        let Some(id) = self.token else { return Ok(()) };
        node(&self.shared)?.spawn(move |node| node.check_role(id, needed, timeout)).await
    }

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
