//! The commands on strings. They read and replace any value, but edit no hash.

use bytes::Bytes;
use kruh_proto::{Expiry, limits};

use super::{
    Call,
    expiry::{Unit, set_expiry, unless_past},
    integer, is,
};
use crate::{
    draft::Draft,
    entry::Entry,
    reply::{Fault, Outcome, Reply},
};

#[derive(Default)]
struct SetOptions<'a> {
    /// Whether the key must be present or absent.
    must_be_present: Option<bool>,
    returns_old: bool,
    keeps_expiry: bool,
    expiry: Option<(Unit, &'a Bytes)>,
}

impl<'a> SetOptions<'a> {
    fn parse(options: &'a [Bytes]) -> Result<Self, Fault> {
        let mut parsed = Self::default();
        let mut words = options.iter();
        while let Some(word) = words.next() {
            let unit = Unit::of_option(word);
            if is(word, "nx") && parsed.must_be_present != Some(true) {
                parsed.must_be_present = Some(false);
            } else if is(word, "xx") && parsed.must_be_present != Some(false) {
                parsed.must_be_present = Some(true);
            } else if is(word, "get") {
                parsed.returns_old = true;
            } else if is(word, "keepttl") && parsed.expiry.is_none() {
                parsed.keeps_expiry = true;
            } else if let Some((unit, amount)) = unit.zip(words.next())
                && !parsed.keeps_expiry
                && parsed.expiry.is_none_or(|(earlier, _)| earlier == unit)
            {
                parsed.expiry = Some((unit, amount));
            } else {
                return Err(Fault::syntax());
            }
        }
        Ok(parsed)
    }
}

/// Whether a `SET` comes to the same whatever its key held.
pub(super) fn is_blind_set(call: &Call) -> bool {
    SetOptions::parse(&call.arguments[2..]).is_ok_and(|options| {
        options.must_be_present.is_none() && !options.returns_old && !options.keeps_expiry
    })
}

pub(super) fn get(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::or_null(draft.bytes(&call.key(0)?)))
}

pub(super) fn mget(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::Array(call.keys()?.iter().map(|name| Reply::or_null(draft.bytes(name))).collect()))
}

pub(super) fn set(draft: &mut Draft, call: &Call) -> Outcome {
    let options = SetOptions::parse(&call.arguments[2..])?;
    let mut expiry = match options.expiry {
        Some((unit, amount)) => Some(unit.positive_expiry(amount, call)?),
        None => None,
    };
    let name = call.key(0)?;
    let old = draft.get(&name);
    let is_allowed = options.must_be_present.is_none_or(|wanted| wanted == old.is_some());
    let reply = match (options.returns_old, is_allowed) {
        (true, _) => Reply::or_null(draft.bytes(&name)),
        (false, true) => Reply::OK,
        (false, false) => Reply::Null,
    };
    if options.keeps_expiry {
        expiry = old.and_then(|old| old.expiry);
    }
    if is_allowed {
        let entry = unless_past(draft, Entry::string(call.arguments[1].clone(), expiry));
        draft.set(name, entry);
    }
    Ok(reply)
}

/// `SETEX` and `PSETEX`.
pub(super) fn setex(draft: &mut Draft, call: &Call) -> Outcome {
    let expiry = Unit::of_command(call).positive_expiry(&call.arguments[1], call)?;
    draft.set(call.key(0)?, Some(Entry::string(call.arguments[2].clone(), Some(expiry))));
    Ok(Reply::OK)
}

pub(super) fn getset(draft: &mut Draft, call: &Call) -> Outcome {
    let old = get(draft, call)?;
    mset(draft, call)?;
    Ok(old)
}

pub(super) fn getdel(draft: &mut Draft, call: &Call) -> Outcome {
    let name = call.key(0)?;
    let old = draft.bytes(&name);
    if old.is_some() {
        draft.set(name, None);
    }
    Ok(Reply::or_null(old))
}

pub(super) fn getex(draft: &mut Draft, call: &Call) -> Outcome {
    let expiry: Option<Expiry> = match &call.arguments[1..] {
        [] => return get(draft, call),
        [word] if is(word, "persist") => None,
        [word, amount] => {
            Some(Unit::of_option(word).ok_or_else(Fault::syntax)?.positive_expiry(amount, call)?)
        }
        _ => return Err(Fault::syntax()),
    };
    let value = get(draft, call)?;
    set_expiry(draft, call.key(0)?, expiry);
    Ok(value)
}

pub(super) fn mset(draft: &mut Draft, call: &Call) -> Outcome {
    let pairs = pairs(call)?;
    for (name, [_, value]) in call.keys()?.into_iter().zip(pairs) {
        draft.set(name, Some(Entry::string(value.clone(), None)));
    }
    Ok(Reply::OK)
}

pub(super) fn msetnx(draft: &mut Draft, call: &Call) -> Outcome {
    pairs(call)?;
    let are_absent = call.keys()?.iter().all(|name| draft.get(name).is_none());
    if are_absent {
        mset(draft, call)?;
    }
    Ok(Reply::flag(are_absent))
}

fn pairs(call: &Call) -> Result<&[[Bytes; 2]], Fault> {
    match call.arguments.as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => Err(Fault::arity(call.command.name)),
    }
}

pub(super) fn strlen(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::count(draft.bytes(&call.key(0)?).map_or(0, |value| value.len())))
}

pub(super) fn append(draft: &mut Draft, call: &Call) -> Outcome {
    let length = draft.bytes(&call.key(0)?).map_or(0, |value| value.len());
    overwrite(draft, call, length, &call.arguments[1])
}

pub(super) fn setrange(draft: &mut Draft, call: &Call) -> Outcome {
    let offset = usize::try_from(integer(&call.arguments[1])?);
    let offset = offset.map_err(|_| Fault::new("offset is out of range"))?;
    match &call.arguments[2] {
        part if part.is_empty() => {
            Ok(Reply::count(draft.editable_string(&call.key(0)?)?.map_or(0, Bytes::len)))
        }
        part => overwrite(draft, call, offset, part),
    }
}

/// Writes `part` into the value, which is padded with zeros up to `offset`.
fn overwrite(draft: &mut Draft, call: &Call, offset: usize, part: &[u8]) -> Outcome {
    let name = call.key(0)?;
    let old = draft.editable_string(&name)?.cloned().unwrap_or_default();
    let end = offset.saturating_add(part.len());
    if end > limits::VALUE_BYTES {
        return Err(limits::value_too_large().into());
    }
    let mut value = Vec::from(old);
    value.resize(value.len().max(end), 0);
    value[offset..end].copy_from_slice(part);
    let length = value.len();
    draft.replace_bytes(name, value.into());
    Ok(Reply::count(length))
}

/// Both ends are included, and a negative one counts from the value's end.
pub(super) fn getrange(draft: &mut Draft, call: &Call) -> Outcome {
    let (first, last) = (integer(&call.arguments[1])?, integer(&call.arguments[2])?);
    let value = draft.bytes(&call.key(0)?).unwrap_or_default();
    let length = value.len() as i64;
    let place = |given: i64| if given < 0 { (length + given).max(0) } else { given };
    let (start, end) = (place(first), place(last).min(length - 1) + 1);
    if start >= end || (last < first && first < 0) {
        return Ok(Reply::text(""));
    }
    Ok(Reply::Bulk(value.slice(start as usize..end as usize)))
}
