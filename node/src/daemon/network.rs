//! The platform's network: one outgoing link to each peer, dialled when it is first needed.

use std::{collections::BTreeMap, sync::Arc};

use futures::{
    FutureExt,
    future::{self, BoxFuture},
};
use kruh_messages::{Request, Response};
use kruh_node::platform::{Failure, Network};
use kruh_proto::{
    Address, Id, Peer,
    link::{self, Caller, Candidacy, Connection, DialError, Pass, Welcome},
};
use parking_lot::Mutex;

use crate::shared::Shared;

/// All calls that need a link while it is being dialled share the one dial.
type Dial = future::Shared<BoxFuture<'static, Result<Arc<Connection>, DialError>>>;
type Pool = Mutex<BTreeMap<(Id, Address), Dial>>;

pub struct Links {
    shared: Arc<Shared>,
    pass: Option<Pass>,
    pool: Arc<Pool>,
}

impl Links {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { pass: shared.secret.clone().map(Pass::from), shared, pool: Arc::default() }
    }

    fn link(&self, peer: &Peer) -> Dial {
        let key = (peer.id, peer.address.clone());
        let mut pool = self.pool.lock();
        if let Some(dial) = pool.get(&key).filter(|dial| is_usable(dial)) {
            return dial.clone();
        }
        let shared = self.shared.clone();
        let pass = self.pass.clone();
        let peer = peer.clone();
        let dial = async move {
            let node = shared.node()?;
            let caller = Caller::Peer(node.with(|node| node.introduce(peer.id)));
            let (connection, welcome) =
                link::dial(&peer.address, Some(peer.id), shared.identity(), pass.as_ref(), caller)
                    .await?;
            node.with(|node| node.hear_welcome(&welcome));
            Ok(Arc::new(connection))
        };
        let dial = dial.boxed().shared();
        pool.insert(key.clone(), dial.clone());
        tokio::spawn(watch(dial.clone(), key, self.pool.clone(), self.shared.clone()));
        dial
    }
}

/// Whether the dial is still under way, or has led to a link that is still open.
fn is_usable(dial: &Dial) -> bool {
    match dial.peek() {
        None => true,
        Some(Ok(connection)) => connection.is_open(),
        Some(Err(_)) => false,
    }
}

/// Drives the dial to its end, tells the node as soon as the link closes, and then forgets the link.
async fn watch(dial: Dial, key: (Id, Address), pool: Arc<Pool>, shared: Arc<Shared>) {
    let closed = dial.await.map(|connection| connection.closed());
    if let Ok(closed) = closed {
        closed.await;
        if let Some(node) = shared.node.get() {
            node.with(|node| node.connection_closed(key.0));
        }
    }
    let mut pool = pool.lock();
    if pool.get(&key).is_some_and(|dial| !is_usable(dial)) {
        pool.remove(&key);
    }
}

impl Network for Links {
    fn greet<'a>(
        &'a self,
        address: &'a Address,
        candidacy: Option<Candidacy>,
    ) -> BoxFuture<'a, Result<Welcome, DialError>> {
        let caller = Caller::Newcomer(candidacy);
        let dial = link::dial(address, None, self.shared.identity(), self.pass.as_ref(), caller);
        dial.map(|dialled| dialled.map(|(_, welcome)| welcome)).boxed()
    }

    fn call<'a>(
        &'a self,
        peer: &'a Peer,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response, Failure>> {
        async move { Ok(self.link(peer).await?.call(request).await?) }.boxed()
    }

    fn hang_up(&self, node: Id) {
        for ((id, _), dial) in self.pool.lock().iter() {
            if *id == node
                && let Some(Ok(connection)) = dial.peek()
            {
                connection.close();
            }
        }
    }
}
