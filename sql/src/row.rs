//! What an expression is evaluated over.

use std::cell::Cell;

use kruh_types::{Error, Scalar, limits};

use crate::Expr;

pub trait Row {
    /// The value of a column or slot.
    fn get(&self, leaf: &Expr) -> Scalar;

    fn meter(&self) -> &Meter;

    /// The value of a subquery for these operands. Only a stage that is computed has subqueries.
    fn subplan(&self, _number: usize, _operands: Vec<Scalar>) -> Scalar {
        Scalar::Null
    }
}

/// Counts the bytes that expressions look at in one row, and notes a limit that they pass.
#[derive(Default)]
pub struct Meter {
    spent_bytes: Cell<usize>,
    has_long_text: Cell<bool>,
}

pub fn text_too_long() -> Error {
    Error::invalid(format!("a computed text has at most {} MiB", limits::VALUE_BYTES >> 20))
}

pub fn check_row_size(row_bytes: usize) -> Result<(), Error> {
    if row_bytes > limits::SELECT_ROW_BYTES {
        return Err(Error::invalid(format!(
            "a row has at most {} MiB, with what it is joined, grouped or sorted by",
            limits::SELECT_ROW_BYTES >> 20
        )));
    }
    Ok(())
}

impl Meter {
    /// Counts work, and tells whether more is allowed.
    pub fn spend(&self, bytes: usize) -> bool {
        self.spent_bytes.update(|spent| spent.saturating_add(bytes));
        self.spent_bytes.get() <= limits::SQL_ROW_BYTES && !self.has_long_text.get()
    }

    /// Counts a value that an expression has given, and tells whether more work is allowed.
    pub fn spend_on(&self, value: &Scalar) -> bool {
        if value.size() > limits::VALUE_BYTES {
            self.has_long_text.set(true);
        }
        self.spend(value.size())
    }

    pub fn total(&self) -> Result<usize, Error> {
        if self.has_long_text.get() {
            return Err(text_too_long());
        }
        if self.spend(0) {
            return Ok(self.spent_bytes.get());
        }
        Err(Error::invalid(format!(
            "the expressions look at more than {} MiB of text in one row",
            limits::SQL_ROW_BYTES >> 20
        )))
    }
}

/// A row that a plan has put together, of joined tables or of a group.
pub struct Slots<'a> {
    values: &'a [Scalar],
    meter: Meter,
}

impl<'a> Slots<'a> {
    pub fn new(values: &'a [Scalar]) -> Self {
        Self { values, meter: Meter::default() }
    }

    /// The bytes that expressions have looked at. After an error, their results are void.
    pub fn work(&self) -> Result<usize, Error> {
        self.meter.total()
    }
}

impl Row for Slots<'_> {
    fn get(&self, leaf: &Expr) -> Scalar {
        match leaf {
            Expr::Slot(slot) => self.values.get(*slot).cloned().unwrap_or(Scalar::Null),
            _ => Scalar::Null,
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}
