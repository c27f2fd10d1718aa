//! Keeps the first of many places or rows, within a count and a size.

use bytes::Bytes;
use kruh_proto::{
    Scalar,
    query::{Order, Place, Row},
};

pub(super) trait Placed {
    fn place(&self) -> &Place;

    fn footprint(&self) -> usize;

    /// The same, fit to be held for long.
    fn detach(self) -> Self;
}

/// It gathers twice what it keeps and then trims, which costs O(log n) an item like a heap.
pub(super) struct Best<T> {
    order: Order,
    most: usize,
    most_bytes: usize,
    /// In order after [`Self::trim`].
    pub items: Vec<T>,
    pub bytes: usize,
    /// The first place that was trimmed away. No later one can be among the best.
    cutoff: Option<Place>,
    /// Size, and not the count, decided what was trimmed.
    pub is_short: bool,
}

impl<T: Placed> Best<T> {
    pub fn new(order: Order, limit: Option<u64>, most_bytes: usize) -> Self {
        let most = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        Self { order, most, most_bytes, items: Vec::new(), bytes: 0, cutoff: None, is_short: false }
    }

    pub fn offer(&mut self, item: T) {
        if self
            .cutoff
            .as_ref()
            .is_some_and(|cutoff| self.order.compare(item.place(), cutoff).is_ge())
        {
            return;
        }
        self.bytes += item.footprint();
        self.items.push(item.detach());
        if self.items.len() / 2 > self.most || self.bytes / 2 > self.most_bytes {
            self.trim();
        }
    }

    pub fn trim(&mut self) {
        self.items.sort_by(|left, right| self.order.compare(left.place(), right.place()));
        let mut kept = 0;
        self.bytes = 0;
        while kept < self.items.len().min(self.most) && self.bytes < self.most_bytes {
            self.bytes += self.items[kept].footprint();
            kept += 1;
        }
        if let Some(cutoff) = self.items.drain(kept..).next() {
            (self.cutoff, self.is_short) = (Some(cutoff.place().clone()), kept < self.most);
        }
    }
}

impl Placed for Place {
    fn place(&self) -> &Place {
        self
    }

    fn footprint(&self) -> usize {
        size_of::<Self>() + self.size()
    }

    /// Copied, so that a short key or value does not keep a whole block of the store in memory.
    fn detach(self) -> Self {
        let value = match self.value {
            Scalar::Text(text) => Scalar::Text(Bytes::copy_from_slice(&text)),
            other => other,
        };
        Self { value, key: Bytes::copy_from_slice(&self.key) }
    }
}

impl Placed for Row {
    fn place(&self) -> &Place {
        &self.place
    }

    fn footprint(&self) -> usize {
        size_of::<Self>() + self.size()
    }

    fn detach(self) -> Self {
        self
    }
}
