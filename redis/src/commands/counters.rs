//! The commands that add to a string or a field.

use bigdecimal::{BigDecimal, RoundingMode, Zero};
use bytes::Bytes;
use kruh_proto::{
    Scalar,
    txn::{Action, Add, Step},
};

use super::{Call, integer};
use crate::{
    draft::Draft,
    reply::{Fault, Outcome, Reply},
};

/// Redis keeps so many digits after the point.
const DECIMALS: i64 = 17;
/// The longest number that Redis reads.
const NUMBER_BYTES: usize = 5 << 10;

/// The step that does what an `INCR`, an `HINCRBY` or their like does, or else fails.
pub(crate) fn as_add(call: &Call) -> Option<Step> {
    let (by, field) = match call.command.name {
        "incr" | "incrby" | "decr" | "decrby" => (increment(call).ok()?, None),
        "hincrby" => {
            let field = std::str::from_utf8(&call.arguments[1]).ok();
            // A row's names are compared as text, in which this character stands for any byte that is none.
            let field = field.filter(|field| !field.contains(char::REPLACEMENT_CHARACTER))?;
            (integer(&call.arguments[2]).ok()?, Some(field.to_owned()))
        }
        _ => return None,
    };
    let [min, max] = [i64::MIN, i64::MAX].map(|bound| Some(Scalar::Integer(bound)));
    let add = Add { field, min, max, is_strict: true, ..Add::new(Scalar::Integer(by)) };
    let (table, key) = call.key(0).ok()?;
    Some(Step { table, key, condition: None, action: Action::Add(add.into()) })
}

fn increment(call: &Call) -> Result<i64, Fault> {
    let amount = call.arguments.get(1).map_or(Ok(1), |amount| integer(amount))?;
    if call.command.name.starts_with("decr") {
        amount.checked_neg().ok_or_else(|| Fault::new("decrement would overflow"))
    } else {
        Ok(amount)
    }
}

/// `INCR`, `INCRBY`, `DECR` and `DECRBY`.
pub(super) fn incr(draft: &mut Draft, call: &Call) -> Outcome {
    let (by, name) = (increment(call)?, call.key(0)?);
    let old = draft.editable_string(&name)?.map_or(Ok(0), |old| integer(old))?;
    let sum = old.checked_add(by).ok_or_else(overflow)?;
    draft.replace_bytes(name, sum.to_string().into());
    Ok(Reply::Integer(sum))
}

pub(super) fn hincrby(draft: &mut Draft, call: &Call) -> Outcome {
    let (by, name, field) = (integer(&call.arguments[2])?, call.key(0)?, &call.arguments[1]);
    let old = draft.hash(&name)?.and_then(|hash| hash.get(field));
    let old = old.map_or(Ok(0), |old| integer(&old));
    let old = old.map_err(|_| Fault::new("hash value is not an integer"))?;
    let sum = old.checked_add(by).ok_or_else(overflow)?;
    draft.edit_hash(name, |hash| hash.set(field, &sum.to_string().into()));
    Ok(Reply::Integer(sum))
}

pub(super) fn incrbyfloat(draft: &mut Draft, call: &Call) -> Outcome {
    let name = call.key(0)?;
    let old = draft.editable_string(&name)?.map_or(Ok(BigDecimal::zero()), |old| decimal(old))?;
    let sum = decimal_sum(old, decimal(&call.arguments[1])?)?;
    draft.replace_bytes(name, sum.clone());
    Ok(Reply::Bulk(sum))
}

pub(super) fn hincrbyfloat(draft: &mut Draft, call: &Call) -> Outcome {
    let (by, name, field) = (decimal(&call.arguments[2])?, call.key(0)?, &call.arguments[1]);
    let old = draft.hash(&name)?.and_then(|hash| hash.get(field));
    let old = old.map_or(Ok(BigDecimal::zero()), |old| decimal(&old));
    let sum = decimal_sum(old.map_err(|_| Fault::new("hash value is not a float"))?, by)?;
    draft.edit_hash(name, |hash| hash.set_number(field, sum.clone()));
    Ok(Reply::Bulk(sum))
}

fn overflow() -> Fault {
    Fault::new("increment or decrement would overflow")
}

/// Redis adds in C's `long double`, where 0.1 and 0.2 make 0.3. Rust has no such type, and decimals give the same.
fn decimal(text: &[u8]) -> Result<BigDecimal, Fault> {
    let invalid = || Fault::new("value is not a valid float");
    let text = std::str::from_utf8(text).ok().filter(|text| text.len() <= NUMBER_BYTES);
    let text = text.ok_or_else(invalid)?;
    // An exponent beyond a real's would take a decimal any amount of memory.
    match text.parse::<f64>() {
        Ok(0.0) => Ok(BigDecimal::zero()),
        Ok(real) if real.is_finite() => text.parse().map_err(|_| invalid()),
        _ => Err(invalid()),
    }
}

fn decimal_sum(left: BigDecimal, right: BigDecimal) -> Result<Bytes, Fault> {
    let sum = (left + right).with_scale_round(DECIMALS, RoundingMode::HalfEven);
    let text = sum.normalized().to_plain_string();
    if !text.parse().is_ok_and(f64::is_finite) {
        return Err(Fault::new("increment would produce NaN or Infinity"));
    }
    Ok(text.into())
}
