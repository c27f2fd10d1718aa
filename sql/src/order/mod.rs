//! Values as bytes that sort as the values do: the entries of indexes, which are stored, and the keys
//! by which a query sorts, groups and joins, which are not.

mod entry;
mod number;
pub mod sort_key;
mod span;

pub use self::{entry::Entry, span::Span};
