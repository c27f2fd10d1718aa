//! The commands on keys of any type.

use kruh_proto::Key;

use super::{Call, is};
use crate::{
    draft::{Draft, Name},
    entry::Entry,
    glob::Glob,
    keyspace::table_named,
    reply::{Fault, Outcome, Reply},
};

pub(crate) fn type_name(entry: Option<&Entry>) -> &'static str {
    match entry.map(Entry::hash) {
        None => "none",
        Some(Ok(_)) => "hash",
        Some(Err(_)) => "string",
    }
}

pub(super) fn type_of(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::status(type_name(draft.get(&call.key(0)?))))
}

pub(super) fn exists(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::count(call.keys()?.iter().filter_map(|name| draft.get(name)).count()))
}

pub(super) fn del(draft: &mut Draft, call: &Call) -> Outcome {
    let mut deleted = 0;
    for name in call.keys()? {
        if draft.get(&name).is_some() {
            draft.set(name, None);
            deleted += 1;
        }
    }
    Ok(Reply::Integer(deleted))
}

/// Where a `RENAME` or a `COPY` puts its value, and whether a `COPY` may replace one there.
pub(super) fn target(call: &Call) -> Result<(Name, bool), Fault> {
    let (mut table, key) = call.key(1)?;
    let mut replaces = false;
    let mut options = call.arguments[2..].iter();
    while let Some(option) = options.next() {
        if is(option, "replace") {
            replaces = true;
        } else if is(option, "db") {
            table = table_named(options.next().ok_or_else(Fault::syntax)?)?;
        } else {
            return Err(Fault::syntax());
        }
    }
    Ok(((table, key), replaces))
}

pub(super) fn rename(draft: &mut Draft, call: &Call) -> Outcome {
    move_entry(draft, call, true).map(|_| Reply::OK)
}

pub(super) fn renamenx(draft: &mut Draft, call: &Call) -> Outcome {
    move_entry(draft, call, false).map(Reply::flag)
}

fn move_entry(draft: &mut Draft, call: &Call, replaces: bool) -> Result<bool, Fault> {
    let (source, target) = (call.key(0)?, call.key(1)?);
    let entry = draft.get(&source).cloned().ok_or_else(|| Fault::new("no such key"))?;
    let moves = source != target && (replaces || draft.get(&target).is_none());
    if moves {
        draft.set(source, None);
        draft.set(target, Some(entry));
    }
    Ok(moves)
}

pub(super) fn copy(draft: &mut Draft, call: &Call) -> Outcome {
    let (source, (target, replaces)) = (call.key(0)?, target(call)?);
    if source == target {
        return Err(Fault::new("source and destination objects are the same"));
    }
    let entry = draft.get(&source).filter(|_| replaces || draft.get(&target).is_none());
    let Some(entry) = entry.cloned() else { return Ok(Reply::flag(false)) };
    draft.set(target, Some(entry));
    Ok(Reply::flag(true))
}

/// What all the keys that a `KEYS` can find start with. A transaction keeps new ones out by that.
pub(super) fn prefix(call: &Call) -> Result<Name, Fault> {
    let prefix = Key::try_from(Glob::new(&call.arguments[0])?.prefix()).map_err(|_| {
        Fault::new("in a MULTI or a script, the pattern of KEYS must start with a plain character")
    })?;
    Ok((call.table.clone(), prefix))
}

/// `KEYS` as part of a transaction.
pub(super) fn keys(draft: &mut Draft, call: &Call) -> Outcome {
    let (glob, prefix) = (Glob::new(&call.arguments[0])?, prefix(call)?);
    glob.check_work(draft.keys_under(&prefix).map(|key| key.bytes().len()).sum())?;
    let keys = draft.keys_under(&prefix).map(|key| key.bytes().clone());
    Ok(Reply::strings(keys.filter(|key| glob.matches(key))))
}
