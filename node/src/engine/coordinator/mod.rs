//! The node that was asked: it drives a plan, and hands its client the answer in pages.
//!
//! An answer in the order of keys or of an index is made page by page, from its snapshot and the client's
//! cursor (`pages.rs`). Any other is made by a task that lives in a `Session` (`driver.rs`). A statement is a
//! series of stages (`program.rs`), and each stage that reads tables is one plan (`plan_run.rs`).

mod attempt;
mod driver;
mod execution;
mod joins;
mod lookups;
pub(crate) mod pages;
mod plan_run;
mod program;
pub(crate) mod readers;
mod report;
mod scan;
mod session;
mod sessions;
mod short_range;

pub(crate) use self::{
    attempt::Attempt,
    driver::Subject,
    execution::{Execution, incomplete},
    joins::BROADCAST_ROWS,
    report::Report,
    scan::{Origin, Scan},
    session::{READING_TIME, RETURN_TIME},
    sessions::{PAUSE_WHEN_CROWDED, Sessions},
};
