//! The files that `kruh export` writes.

pub(crate) mod form;
mod formulas;
pub mod json_lines;
mod sheet;

pub use self::{
    formulas::{guard_formulas, unguard_formulas},
    sheet::Sheet,
};
