//! What happens to rows. Operators are synchronous, and know nothing of the network.

mod answer;
mod budget;
mod join_table;
mod key_filters;
mod pass;
mod reader;
pub(crate) mod record;
mod scratch;
mod sink;
mod sorter;

pub(crate) use self::{
    answer::{Answer, Arrival, MODEST_SORT_BYTES},
    budget::{Budget, Charge, Pool, size_text},
    join_table::JoinTable,
    key_filters::{KeyFilters, filter_of, meeting_node},
    pass::{MAX_WORK_BYTES, Pass, load},
    reader::{ColumnList, MAX_SAMPLED, MAX_SAMPLED_BYTES, TableReader},
    scratch::Scratch,
    sink::{JoinPacker, Sink},
    sorter::Sorter,
};
