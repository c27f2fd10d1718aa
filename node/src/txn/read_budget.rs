//! Bounds the memory of the large values that a node's transactions have read, and not yet sent.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::Refusal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::platform::{Env, Failure};

const BUDGET_BYTES: usize = 256 << 20;
/// A read this small is within what its request was admitted with.
const FREE_BYTES: usize = 64 << 10;
const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct ReadBudget {
    env: Env,
    free: Arc<Semaphore>,
}

/// One read's part of the budget.
pub(super) struct Share(Option<Arc<OwnedSemaphorePermit>>);

impl ReadBudget {
    pub fn new(env: Env) -> Self {
        Self { env, free: Semaphore::new(BUDGET_BYTES).into() }
    }

    pub async fn take(&self, bytes: usize) -> Result<Share, Failure> {
        if bytes <= FREE_BYTES {
            return Ok(Share(None));
        }
        let acquire = self.free.clone().acquire_many_owned(bytes.min(BUDGET_BYTES) as u32);
        match self.env.before(self.env.after(MAX_WAIT), acquire).await {
            Some(Ok(permit)) => Ok(Share(Some(permit.into()))),
            _ => Err(Refusal::Busy.into()),
        }
    }
}

impl Share {
    /// Keeps the share taken for as long as any part of `value` is in memory.
    pub fn attach(&self, value: Bytes) -> Bytes {
        match &self.0 {
            Some(permit) => Bytes::from_owner(Charged { value, _permit: permit.clone() }),
            None => value,
        }
    }
}

struct Charged {
    value: Bytes,
    _permit: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.value
    }
}
