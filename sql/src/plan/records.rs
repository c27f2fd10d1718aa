//! Lowers a range or a top-k query to a plan.
//!
//! Bounds, a prefix and a cursor all become conditions of the table's filter. So a scan and an index
//! serve them as they serve any `WHERE`.

use std::cmp::Ordering;

use bytes::Bytes;
use kruh_types::{Error, KeyRange, Place, Scalar, TableName};
use serde::{Deserialize, Serialize};

use super::{Column, Plan, Source};
use crate::{
    Operator::{And, Equal, Greater, GreaterOrEqual, Less, Or},
    expr::{Expr, Function},
    order::sort_key,
    parse::check_limits,
    statement::Direction,
};

/// A query that returns whole records, in the order of their keys or of an expression.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordQuery {
    pub table: TableName,
    pub keys: KeyRange,
    pub filter: Option<String>,
    /// What the records are sorted by before their keys. Those for which it is null are left out.
    pub by: Option<By>,
    /// The lowest and the highest value of `by`.
    pub from: Option<Scalar>,
    pub to: Option<Scalar>,
    /// The value of `by` must be text that starts with this.
    pub prefix: Option<Bytes>,
    /// The value of `by` is a score, so it must be a number.
    pub is_top_k: bool,
    pub order: Order,
    pub after: Option<Place>,
    pub limit: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum By {
    Column(String),
    Expression(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    pub values_descend: bool,
    pub keys_descend: bool,
}

impl RecordQuery {
    /// All the records of `table`, by key.
    pub fn all(table: TableName) -> Self {
        Self {
            table,
            keys: KeyRange::default(),
            filter: None,
            by: None,
            from: None,
            to: None,
            prefix: None,
            is_top_k: false,
            order: Order::default(),
            after: None,
            limit: None,
        }
    }

    /// The fields that the query reads.
    pub fn columns(&self) -> Result<Vec<String>, Error> {
        let mut columns = Vec::new();
        if let Some(by) = &self.by {
            columns = by.expr()?.columns();
        }
        if let Some(filter) = &self.filter {
            columns.extend(Expr::parse(filter)?.columns());
        }
        Ok(columns)
    }

    /// Has `by` stand for the column of that very name, whatever else it could mean.
    pub fn take_by_for_column(&mut self) {
        if let Some(By::Expression(text)) = &self.by {
            self.by = Some(By::Column(text.clone()));
        }
    }

    /// Whether the records come in the order of their keys, in which they are also stored.
    pub fn is_by_key(&self) -> Result<bool, Error> {
        match &self.by {
            Some(by) => Ok(by.expr()? == Expr::Key),
            None => Ok(true),
        }
    }

    pub(super) fn plan(&self) -> Result<Plan, Error> {
        let mut plan = Plan { returns_records: true, limit: self.limit, ..Plan::default() };
        let mut source = Source::new(self.table.clone(), self.table.to_string());
        source.keys = self.keys.clone();
        let mut conditions = Vec::new();
        let mut terms = Vec::new();
        let is_by_key = self.is_by_key()?;
        if let Some(by) = &self.by {
            let value = by.expr()?;
            conditions = self.bounds_on(&value);
            if is_by_key && let Some(bounds) = Expr::all(conditions.clone()) {
                source.keys = bounds.key_range();
            }
            if !is_by_key && let Some(after) = &self.after {
                conditions.push(self.order.comes_after(&value, after));
            }
            if let By::Expression(text) = by {
                source.watched.insert(text.clone());
            }
            plan.outputs.push(Expr::Slot(0));
            terms.push((value, self.order.values_descend));
        }
        if is_by_key && let Some(after) = &self.after {
            source.keys.continue_after(&after.key, self.order.keys_descend);
        }
        if let Some(filter) = &self.filter {
            conditions.push(Expr::parse(filter)?);
        }
        source.filter = Expr::all(conditions);
        source.watched.extend(self.columns()?);
        plan.sources.push(source);

        terms.push((Expr::Key, self.order.keys_descend));
        for (leaf, descends) in terms {
            plan.order.push((Expr::Slot(plan.slots.len()), direction(descends)));
            plan.slots.push(Column { table: 0, leaf });
        }
        Ok(plan)
    }

    /// The conditions for `from`, `to` and `prefix`. A lower bound is always there to leave nulls
    /// out, and a top-k's upper bound of infinity leaves text out.
    fn bounds_on(&self, value: &Expr) -> Vec<Expr> {
        let compare = |operator, bound| Expr::binary(value.clone(), operator, Expr::Literal(bound));
        let lowest = self.from.clone().unwrap_or(Scalar::Real(f64::NEG_INFINITY));
        let highest =
            if self.is_top_k { Some(Scalar::Real(f64::INFINITY)) } else { self.to.clone() };
        let mut conditions = vec![match highest {
            Some(highest) => Expr::call(
                Function::Between,
                vec![value.clone(), Expr::Literal(lowest), Expr::Literal(highest)],
            ),
            None => compare(GreaterOrEqual, lowest),
        }];
        if let Some(prefix) = &self.prefix {
            let mut texts = KeyRange::default();
            texts.keep_prefix(prefix);
            conditions.push(compare(GreaterOrEqual, Scalar::Text(texts.start)));
            conditions.extend(texts.end.map(|end| compare(Less, Scalar::Text(end))));
        }
        conditions
    }
}

impl By {
    /// What `text` stands for, unless some row has a column of that very name.
    pub fn guess(text: &str) -> Result<Self, Error> {
        check_limits(text)?;
        match Expr::parse(text) {
            // No order follows from a constant such as 2019, so it is meant as a name.
            Ok(by) if !by.is_constant() && by.name() != Some(text) => {
                Ok(Self::Expression(text.to_owned()))
            }
            _ => Ok(Self::Column(text.to_owned())),
        }
    }

    pub fn text(&self) -> &str {
        let (Self::Column(text) | Self::Expression(text)) = self;
        text
    }

    pub fn expr(&self) -> Result<Expr, Error> {
        match self {
            Self::Column(name) => Ok(Expr::named(name)),
            Self::Expression(text) => Expr::parse(text),
        }
    }
}

impl Order {
    /// `Less` if `left` is returned first.
    pub fn compare_values(self, left: &Scalar, right: &Scalar) -> Ordering {
        if self.values_descend { right.cmp(left) } else { left.cmp(right) }
    }

    pub fn reversed(self) -> Self {
        Self { values_descend: !self.values_descend, keys_descend: !self.keys_descend }
    }

    /// Bytes that sort as the places do in this order.
    pub fn sort_key(self, place: &Place) -> Vec<u8> {
        let mut key = Vec::new();
        sort_key::push_directed(&mut key, &place.value, direction(self.values_descend));
        sort_key::push_directed(
            &mut key,
            &Scalar::Text(place.key.clone()),
            direction(self.keys_descend),
        );
        key
    }

    /// The condition that a record, which is sorted by `value`, comes after `place`.
    fn comes_after(self, value: &Expr, place: &Place) -> Expr {
        let later = |descends| if descends { Less } else { Greater };
        let bound = Expr::Literal(place.value.clone());
        let key = Expr::Literal(Scalar::Text(place.key.clone()));
        let has_later_value =
            Expr::binary(value.clone(), later(self.values_descend), bound.clone());
        let has_same_value = Expr::binary(value.clone(), Equal, bound);
        let has_later_key = Expr::binary(Expr::Key, later(self.keys_descend), key);
        Expr::binary(has_later_value, Or, Expr::binary(has_same_value, And, has_later_key))
    }
}

fn direction(descends: bool) -> Direction {
    Direction { descends, nulls_are_largest: false }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fields;

    const VALUES: [&str; 9] =
        ["null", "-1e999", "1", "2", "1e999", r#""""#, r#""a""#, r#""ab""#, r#""b""#];

    /// The values, under the key `k`, that the lowered filter lets pass.
    fn passing(change: impl Fn(&mut RecordQuery)) -> String {
        let mut query = RecordQuery::all("t".parse().unwrap());
        query.by = Some(By::Column("n".to_owned()));
        change(&mut query);
        let filter = query.plan().unwrap().sources.remove(0).filter.unwrap();
        let passes = |value: &&str| {
            filter.holds(&Fields::new(&"k".into(), &format!(r#"{{"n": {value}}}"#).into()))
        };
        VALUES.into_iter().filter(passes).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn bounds_on_the_key_confine_the_scan() {
        let mut query = RecordQuery::all("t".parse().unwrap());
        query.by = Some(By::Column("_key".to_owned()));
        query.from = Some(Scalar::Text("b".into()));
        query.to = Some(Scalar::Text("d".into()));
        let keys = query.plan().unwrap().sources.remove(0).keys;
        let scanned = ["a", "b", "d", "e"].map(|key| keys.contains(key.as_bytes()));
        assert_eq!(scanned, [false, true, true, false]);
    }

    #[test]
    fn bounds_and_cursors_become_conditions() {
        let place = |key: &'static str| Some(Place { value: Scalar::Integer(2), key: key.into() });
        assert_eq!(passing(|_| {}), VALUES[1..].join(" "));
        assert_eq!(passing(|query| query.is_top_k = true), "-1e999 1 2 1e999");
        assert_eq!(passing(|query| query.to = Some(Scalar::Integer(1))), "-1e999 1");
        assert_eq!(passing(|query| query.from = Some(Scalar::Text("ab".into()))), r#""ab" "b""#);
        assert_eq!(passing(|query| query.prefix = Some("a".into())), r#""a" "ab""#);
        assert_eq!(passing(|query| query.after = place("j")), VALUES[3..].join(" "));
        assert_eq!(passing(|query| query.after = place("k")), VALUES[4..].join(" "));
        let backwards = |query: &mut RecordQuery| {
            query.order = query.order.reversed();
            query.after = place("l");
        };
        assert_eq!(passing(backwards), "-1e999 1 2");
    }
}
