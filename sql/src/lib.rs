//! Kruh's SQL: statements and expressions as text, as trees and as plans, and their values for a row.
//!
//! The semantics are SQLite's, and `docs/using/sql.md` lists the differences. Nothing here does I/O or knows
//! of the ring.
//!
//! | Stage | Modules |
//! |---|---|
//! | text to tree | `parse`, `statement`, and `functions` for their names |
//! | tree to stages | [`plan`] |
//! | the stages that one node computes | [`run`] |
//! | an expression's value | `eval`, with `arithmetic`, `strings`, `pattern`, `convert`, `calendar` and `json` |
//! | aggregates | `accumulate` and [`groups`] |
//! | what `INSERT`, `UPDATE` and `DELETE` write | [`change`] |
//! | what an index can do for a condition or a score | `bounds`, `monotone`, and [`order`] for its entries |
//!
//! This crate is internal to Kruh: its Rust API is not stable.

pub mod change;
pub mod groups;
pub mod order;
pub mod plan;
pub mod run;

mod accumulate;
mod add;
mod arithmetic;
mod bounds;
mod calendar;
mod convert;
mod eval;
mod expr;
mod fields;
mod functions;
mod json;
mod key_range;
mod monotone;
mod object;
mod parse;
mod pattern;
mod print;
mod printf;
mod row;
mod shape;
mod statement;
mod strings;
mod suggest;
#[cfg(test)]
mod tests;
mod tree;

pub use self::{
    add::{add_to, holds_plain_integer, plain_integer},
    convert::text,
    expr::{Expr, Function, Operator, Type},
    fields::Fields,
    functions::Aggregate,
    monotone::Monotone,
    object::{decode_string, written_members},
    parse::place_in,
    row::{Slots, check_row_size, text_too_long},
    shape::Shape,
    statement::{Direction, Statement},
    suggest::{QUOTING_ADVICE, is_near, quote, suggestion, unknown_column},
};
