//! Kruh's SQL: statements and expressions as text, as trees and as plans, and their values for a row.
//!
//! The semantics are SQLite's, and `docs/using/sql.md` lists the differences. Nothing here does I/O or knows
//! of the ring.
//!
//! | Stage | Modules |
//! |---|---|
//! | text to tree | `tokens`, `parse`, `statement`, and `functions` for their names |
//! | tree to plan | [`plan`] |
//! | evaluation | `eval`, with `arithmetic`, `strings`, `pattern` and `convert`; [`accumulate`] for aggregates |
//! | what an index can do for a condition or a score | `bounds`, `monotone`, and [`order`] for its entries |
//!
//! This crate is internal to Kruh: its Rust API is not stable.

pub mod accumulate;
pub mod order;
pub mod plan;

mod add;
mod arithmetic;
mod bounds;
mod convert;
mod dates;
mod eval;
mod expr;
mod fields;
mod functions;
mod key_range;
mod monotone;
mod object;
mod parse;
mod pattern;
mod print;
mod row;
mod shape;
mod statement;
mod strings;
mod suggest;
#[cfg(test)]
mod tests;
mod tokens;
mod tree;

pub use self::{
    add::add_to,
    convert::text,
    expr::{Expr, Function, Operator, Type},
    fields::Fields,
    functions::Aggregate,
    monotone::Monotone,
    row::{Slots, text_too_long},
    shape::Shape,
    statement::{Direction, Statement},
    suggest::{QUOTING_ADVICE, quote, suggestion, unknown_column},
};
