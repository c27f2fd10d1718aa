//! SQL's `SELECT`.

use std::{sync::Arc, time::Duration};

use kruh_proto::{Error, Id, select};

use crate::{
    overlay::Overlay,
    query::Queries,
    replication::Replication,
    seam::{Env, Failure},
};

pub(crate) struct Selects {}

impl Selects {
    pub fn new(_: Env, _: Arc<Overlay>, _: Arc<Replication>, _: Arc<Queries>) -> Self {
        Self {}
    }

    pub fn start(self: &Arc<Self>) {}

    pub async fn handle(
        self: &Arc<Self>,
        _from: Id,
        _: select::PeerRequest,
    ) -> Result<select::PeerResponse, Failure> {
        Err(Failure::unavailable("SQL is not built"))
    }

    pub async fn page(
        self: &Arc<Self>,
        _: select::Request,
        _deadline: Duration,
    ) -> Result<select::Page, Error> {
        Err(Error::invalid("SQL is not built"))
    }
}
