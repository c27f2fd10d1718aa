//! The commands on hashes. Any JSON object is one.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Call, is};
use crate::{
    draft::Draft,
    hash::Hash,
    keyspace::{ScanOptions, parse_cursor},
    reply::{Fault, Outcome, Reply},
};

/// The value of the field that follows the key.
fn field(draft: &Draft, call: &Call) -> Result<Option<Bytes>, Fault> {
    Ok(draft.hash(&call.key(0)?)?.and_then(|hash| hash.get(&call.arguments[1])))
}

fn fields(draft: &Draft, call: &Call) -> Result<impl Iterator<Item = (Bytes, Bytes)>, Fault> {
    Ok(draft.hash(&call.key(0)?)?.into_iter().flat_map(Hash::fields))
}

fn length(draft: &Draft, call: &Call) -> Result<usize, Fault> {
    Ok(draft.hash(&call.key(0)?)?.map_or(0, Hash::len))
}

pub(super) fn hset(draft: &mut Draft, call: &Call) -> Outcome {
    let (pairs, []) = call.arguments[1..].as_chunks() else {
        return Err(Fault::arity(call.command.name));
    };
    let before = length(draft, call)?;
    draft.edit_hash(call.key(0)?, |hash| {
        pairs.iter().for_each(|[field, value]| hash.set(field, value));
    });
    Ok(Reply::count(length(draft, call)? - before))
}

pub(super) fn hmset(draft: &mut Draft, call: &Call) -> Outcome {
    hset(draft, call).map(|_| Reply::OK)
}

pub(super) fn hsetnx(draft: &mut Draft, call: &Call) -> Outcome {
    if field(draft, call)?.is_some() { Ok(Reply::flag(false)) } else { hset(draft, call) }
}

pub(super) fn hdel(draft: &mut Draft, call: &Call) -> Outcome {
    let (name, fields) = (call.key(0)?, &call.arguments[1..]);
    let before = length(draft, call)?;
    if draft.hash(&name)?.is_some_and(|hash| fields.iter().any(|field| hash.has(field))) {
        draft.edit_hash(name, |hash| hash.remove(fields));
    }
    Ok(Reply::count(before - length(draft, call)?))
}

pub(super) fn hget(draft: &mut Draft, call: &Call) -> Outcome {
    field(draft, call).map(Reply::or_null)
}

pub(super) fn hexists(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::flag(field(draft, call)?.is_some()))
}

pub(super) fn hstrlen(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::count(field(draft, call)?.map_or(0, |value| value.len())))
}

pub(super) fn hmget(draft: &mut Draft, call: &Call) -> Outcome {
    let hash = draft.hash(&call.key(0)?)?;
    // A field that is named many times is decoded once.
    let mut values = BTreeMap::new();
    let mut value = |field| {
        values.entry(field).or_insert_with(|| hash.and_then(|hash| hash.get(field))).clone()
    };
    Ok(Reply::Array(
        call.arguments[1..].iter().map(|field| Reply::or_null(value(&field[..]))).collect(),
    ))
}

pub(super) fn hlen(draft: &mut Draft, call: &Call) -> Outcome {
    length(draft, call).map(Reply::count)
}

pub(super) fn hgetall(draft: &mut Draft, call: &Call) -> Outcome {
    let pairs = fields(draft, call)?.flat_map(|(name, value)| [name, value]);
    Ok(Reply::Map(pairs.map(Reply::Bulk).collect()))
}

pub(super) fn hkeys(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::strings(fields(draft, call)?.map(|(name, _)| name)))
}

pub(super) fn hvals(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::strings(fields(draft, call)?.map(|(_, value)| value)))
}

/// A hash is one value, so its first page has all of it. Redis answers so for a small one.
pub(super) fn hscan(draft: &mut Draft, call: &Call) -> Outcome {
    parse_cursor(&call.arguments[1])?;
    let (options, has_values) = match &call.arguments[2..] {
        [options @ .., last] if options.len() % 2 == 0 && is(last, "novalues") => (options, false),
        options => (options, true),
    };
    let ScanOptions { glob, kind: None, .. } = ScanOptions::parse(options)? else {
        return Err(Fault::syntax());
    };
    if let Some(glob) = &glob {
        glob.check_work(fields(draft, call)?.map(|(name, _)| name.len()).sum())?;
    }
    let mut found = Vec::new();
    for (name, value) in fields(draft, call)? {
        if glob.as_ref().is_none_or(|glob| glob.matches(&name)) {
            found.push(name);
            found.extend(has_values.then_some(value));
        }
    }
    Ok(Reply::Array(vec![Reply::text("0"), Reply::strings(found)]))
}
