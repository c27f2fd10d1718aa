//! Gets joins and filters out of an `OR`, which would otherwise be tested on every pair of rows.

use crate::{Expr, Operator};

/// Finding the common parts takes time that grows with the square of this.
const MAX_PARTS: usize = 256;

/// The conjuncts of a condition. `(a AND b) OR (a AND c)` gives `a`, and `b OR c`.
pub(super) fn factored(condition: Expr) -> Vec<Expr> {
    condition.into_conjuncts().into_iter().flat_map(factor).collect()
}

fn factor(condition: Expr) -> Vec<Expr> {
    let Some(mut branches) = branches(&condition) else { return vec![condition] };
    let has = |parts: &[Expr], wanted: &Expr| parts.iter().any(|part| part.is_same(wanted));
    let mut common = branches[0].clone();
    common.retain(|part| branches.iter().all(|branch| has(branch, part)));
    if common.is_empty() {
        return vec![condition];
    }
    for branch in &mut branches {
        branch.retain(|part| !has(&common, part));
    }
    common.extend(any_of(branches));
    common
}

/// What follows from an `OR` for the rows of one table, if each of its branches has parts that are that table's own.
pub(super) fn implied(condition: &Expr, is_own: impl Fn(&Expr) -> bool) -> Option<Expr> {
    let mut branches = branches(condition)?;
    branches.iter_mut().for_each(|branch| branch.retain(&is_own));
    any_of(branches)
}

/// The conjuncts of each branch, if the condition is an `OR` of modest size.
fn branches(condition: &Expr) -> Option<Vec<Vec<Expr>>> {
    let Expr::Chain(_, links) = condition else { return None };
    links.last().filter(|(last, _)| *last == Operator::Or)?;
    let branches: Vec<_> =
        condition.clone().split_at(Operator::Or).into_iter().map(Expr::into_conjuncts).collect();
    (branches.iter().map(Vec::len).sum::<usize>() <= MAX_PARTS).then_some(branches)
}

/// `None` if some branch has no conjuncts, and so always holds.
fn any_of(branches: Vec<Vec<Expr>>) -> Option<Expr> {
    Expr::join(Operator::Or, branches.into_iter().map(Expr::all).collect::<Option<Vec<_>>>()?)
}
