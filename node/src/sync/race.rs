//! A race of two futures, whose winner does not depend on chance.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

/// The result of `work`, or `None` if `rival` ends first. When both could, `work` wins.
///
/// An `async fn` would hold each argument twice, which doubles a future's size at every level.
pub(crate) fn unless<W: Future, R: Future>(rival: R, work: W) -> Race<W, R> {
    Race { work, rival }
}

pin_project_lite::pin_project! {
    pub(crate) struct Race<W, R> {
        #[pin]
        work: W,
        #[pin]
        rival: R,
    }
}

impl<W: Future, R: Future> Future for Race<W, R> {
    type Output = Option<W::Output>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let this = self.project();
        match this.work.poll(context) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => this.rival.poll(context).map(|_| None),
        }
    }
}
