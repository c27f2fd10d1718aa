//! A condition variable for tasks.

use tokio::sync::Notify;

/// Wakes the tasks that wait for some state to change, in the order in which they came.
#[derive(Default)]
pub(crate) struct Signal(Notify);

impl Signal {
    /// Call this after changing the state.
    pub fn notify(&self) {
        self.0.notify_waiters();
    }

    pub async fn until(&self, mut holds: impl FnMut() -> bool) {
        loop {
            // Created first, so that a change between the check and the wait is not missed.
            let notified = self.0.notified();
            if holds() {
                return;
            }
            notified.await;
        }
    }
}
