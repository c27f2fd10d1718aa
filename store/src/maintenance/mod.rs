//! What keeps reads quick and files small, between commits and behind them.

mod buffer;
mod buffer_filter;
pub(crate) mod flush;
mod merge;
mod policy;
mod retired;
mod scrub;
mod workers;

pub(crate) use self::{
    buffer::{Buffer, BufferMerge, FAN_IN},
    buffer_filter::BufferFilter,
    merge::Merger,
    policy::Pressure,
    retired::Retired,
    workers::Wakeup,
};
pub use self::{scrub::Scrub, workers::Workers};
