//! The commands on when keys expire.

use kruh_proto::Expiry;

use super::{Call, integer, is};
use crate::{
    draft::{Draft, Name},
    entry::Entry,
    reply::{Fault, Outcome, Reply, quoted},
};

/// How a command or an option states a time.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Unit {
    ms: i64,
    /// It is counted from 1970, and not from now.
    is_absolute: bool,
}

impl Unit {
    /// `EX`, `PX`, `EXAT` or `PXAT`.
    pub fn of_option(word: &[u8]) -> Option<Self> {
        let units =
            [("ex", 1000, false), ("px", 1, false), ("exat", 1000, true), ("pxat", 1, true)];
        let (_, ms, is_absolute) = units.into_iter().find(|(name, ..)| is(word, name))?;
        Some(Self { ms, is_absolute })
    }

    /// Redis's names tell it: `PEXPIREAT` has milliseconds since 1970, and `TTL` has seconds from now.
    pub fn of_command(call: &Call) -> Self {
        let name = call.command.name;
        let ms = if name.starts_with('p') { 1 } else { 1000 };
        Self { ms, is_absolute: name.ends_with("at") || name.ends_with("time") }
    }

    /// The expiry of a `SET` or its like, which takes no amount below 1.
    pub fn positive_expiry(self, amount: &[u8], call: &Call) -> Result<Expiry, Fault> {
        let ms = u64::try_from(self.to_ms(amount, call)?).ok().filter(|&ms| ms > 0);
        Ok(self.expiry(ms.ok_or_else(|| invalid_time(call))?))
    }

    fn to_ms(self, amount: &[u8], call: &Call) -> Result<i64, Fault> {
        integer(amount)?.checked_mul(self.ms).ok_or_else(|| invalid_time(call))
    }

    fn expiry(self, ms: u64) -> Expiry {
        if self.is_absolute { Expiry::AtMs(ms) } else { Expiry::AfterMs(ms) }
    }
}

fn invalid_time(call: &Call) -> Fault {
    Fault::new(format_args!("invalid expire time in '{}' command", call.command.name))
}

fn moment_of(draft: &mut Draft, expiry: Expiry) -> u64 {
    match expiry {
        Expiry::AfterMs(ms) => draft.now_ms().saturating_add(ms),
        Expiry::AtMs(at_ms) => at_ms,
    }
}

/// `None` if the entry has expired already.
pub(super) fn unless_past(draft: &mut Draft, entry: Entry) -> Option<Entry> {
    let is_past = match entry.expiry {
        None => false,
        Some(Expiry::AfterMs(ms)) => ms == 0,
        Some(Expiry::AtMs(at_ms)) => at_ms <= draft.now_ms(),
    };
    (!is_past).then_some(entry)
}

/// Tells whether the key exists, and had an expiry or gets one.
pub(super) fn set_expiry(draft: &mut Draft, name: Name, expiry: Option<Expiry>) -> bool {
    let entry = draft.get(&name).filter(|entry| entry.expiry.is_some() || expiry.is_some());
    let Some(mut entry) = entry.cloned() else { return false };
    entry.expiry = expiry;
    let entry = unless_past(draft, entry);
    draft.set(name, entry);
    true
}

/// `EXPIRE`, `PEXPIRE`, `EXPIREAT` and `PEXPIREAT`.
pub(super) fn expire(draft: &mut Draft, call: &Call) -> Outcome {
    let options = &call.arguments[2..];
    let known = ["nx", "xx", "gt", "lt"];
    if let Some(other) = options.iter().find(|word| !known.iter().any(|name| is(word, name))) {
        return Err(Fault::new(format_args!("Unsupported option {}", quoted(other))));
    }
    let [if_none, if_some, if_later, if_earlier] =
        known.map(|name| options.iter().any(|word| is(word, name)));
    if if_none && (if_some || if_later || if_earlier) {
        return Err(Fault::new("NX and XX, GT or LT options at the same time are not compatible"));
    }
    if if_later && if_earlier {
        return Err(Fault::new("GT and LT options at the same time are not compatible"));
    }
    let unit = Unit::of_command(call);
    let expiry = unit.expiry(unit.to_ms(&call.arguments[1], call)?.try_into().unwrap_or(0));
    let name = call.key(0)?;
    let new_ms = moment_of(draft, expiry);
    let is_allowed = match draft.get(&name).and_then(|entry| entry.expiry) {
        None => !if_some && !if_later,
        Some(old) => {
            let old_ms = moment_of(draft, old);
            !if_none && (!if_later || new_ms > old_ms) && (!if_earlier || new_ms < old_ms)
        }
    };
    Ok(Reply::flag(is_allowed && set_expiry(draft, name, Some(expiry))))
}

pub(super) fn persist(draft: &mut Draft, call: &Call) -> Outcome {
    Ok(Reply::flag(set_expiry(draft, call.key(0)?, None)))
}

/// `TTL`, `PTTL`, `EXPIRETIME` and `PEXPIRETIME`.
pub(super) fn ttl(draft: &mut Draft, call: &Call) -> Outcome {
    let Some(entry) = draft.get(&call.key(0)?) else { return Ok(Reply::Integer(-2)) };
    let Some(expiry) = entry.expiry else { return Ok(Reply::Integer(-1)) };
    let unit = Unit::of_command(call);
    let start_ms = if unit.is_absolute { 0 } else { draft.now_ms() };
    let ms = moment_of(draft, expiry).saturating_sub(start_ms);
    let ms = i64::try_from(ms).unwrap_or(i64::MAX);
    Ok(Reply::Integer(ms.saturating_add(unit.ms / 2) / unit.ms))
}

pub(super) fn time(draft: &mut Draft, _: &Call) -> Outcome {
    let now_ms = draft.now_ms();
    Ok(Reply::strings([now_ms / 1000, now_ms % 1000 * 1000].map(|part| part.to_string().into())))
}
