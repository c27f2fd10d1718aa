//! Top-k over sorted lists: TA, BPA and TPUT, which know nothing of where the lists are.
//!
//! Each looks up every item that can be among the best k, and as few others as it can. All want the
//! highest scores of a monotone function of the lists' values. An item that is missing from a list
//! has no score. They stop only when the k-th score is above all that may be left, since an unseen
//! item that ties with it may have the smaller key.

pub(crate) mod bpa;
mod reader;
pub(crate) mod ta;
#[cfg(test)]
mod tests;
pub(crate) mod tput;

use kruh_proto::Key;

pub use self::reader::Reader;

#[derive(Debug, Clone)]
pub struct Item {
    pub key: Key,
    pub value: f64,
}

/// The highest score of an item whose value in each list is at most the one given.
pub type Ceiling<'a> = &'a (dyn Fn(&[f64]) -> f64 + Sync);

/// Lists of the same items, each with its highest values first.
pub trait Lists: Send {
    type Error: Send;

    fn count(&self) -> usize;

    /// Sorted access: each list's next items, at least as many as wanted unless it ends.
    fn read(
        &mut self,
        wanted: &[usize],
    ) -> impl Future<Output = Result<Vec<Vec<Item>>, Self::Error>> + Send;

    /// Random access: each item's score, or `None` if it cannot be part of the answer.
    fn look_up(
        &mut self,
        keys: &[Key],
    ) -> impl Future<Output = Result<Vec<Option<f64>>, Self::Error>> + Send;
}
