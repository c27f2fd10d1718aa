//! `put`, `get`, `expire` and `delete`.

use std::{ffi::OsString, io::IsTerminal};

use kruh_client::{Condition, Table, Version};
use kruh_proto::{Key, limits};
use kruh_types::text::insert_bytes;
use serde_json::Map;

use crate::{
    args::{Expire, KeyFormat, Lifetime, Put},
    failure::{Exit, Failure},
    input::read_stdin,
    output::{Format, Output, RecordList, note, printable},
};

pub async fn put(
    table: &Table,
    keys: KeyFormat,
    put: Put,
    output: &mut Output,
) -> Result<(), Failure> {
    if !put.more_words.is_empty() {
        return Err(Failure::input(
            "put takes one value; put quotes around one with spaces: kruh put KEY 'two words'",
        ));
    }
    let key = keys.decode(&put.key)?;
    // A bad key is refused before stdin is waited for.
    Key::new(&key)?;
    let mut table = with_id(table, put.id)?;
    if let Some(ttl) = put.ttl {
        table = table.with_ttl(ttl)?;
    }
    let value = match put.value {
        Some(value) => value.into_encoded_bytes(),
        None => read_value()?,
    };
    let condition = match put.if_version {
        Some(version) => Some(Condition::Version(version)),
        None if put.if_absent => Some(Condition::Absent),
        None => None,
    };
    let version = match condition {
        Some(condition) => table.put_if(&key, value, condition).await?,
        None => table.put(&key, value).await?,
    };
    print_version(&key, version, output)
}

pub async fn get(
    table: &Table,
    key: &[u8],
    stale: bool,
    output: &mut Output,
) -> Result<(), Failure> {
    let record = if stale { table.get_stale(key).await? } else { table.get(key).await? };
    let record = record.ok_or_else(|| no_such_key(key))?;
    if output.format == Format::Table {
        return output.value(&record.value);
    }
    let mut list = RecordList::new(output, None);
    list.push(&record)?;
    list.finish()
}

pub async fn expire(
    table: &Table,
    keys: KeyFormat,
    expire: Expire,
    output: &mut Output,
) -> Result<(), Failure> {
    let key = keys.decode(&expire.key)?;
    let table = with_id(table, expire.id)?;
    let Lifetime(ttl) = expire.lifetime;
    let version = match expire.if_version {
        Some(version) => table.expire_if(&key, ttl, Condition::Version(version)).await?,
        None => table.expire(&key, ttl).await?,
    };
    print_version(&key, version.ok_or_else(|| no_such_key(&key))?, output)
}

pub async fn delete(
    table: &Table,
    key: &[u8],
    if_version: Option<Version>,
    output: &mut Output,
) -> Result<(), Failure> {
    match if_version {
        Some(version) => table.delete_if(key, Condition::Version(version)).await?,
        None => table.delete(key).await?,
    }
    let mut deleted = Map::new();
    insert_bytes(&mut deleted, "key", key);
    output.object(deleted, &[])
}

pub fn with_id(table: &Table, id: Option<OsString>) -> Result<Table, Failure> {
    match id {
        Some(id) => Ok(table.with_id(id.as_encoded_bytes())?),
        None => Ok(table.clone()),
    }
}

fn print_version(key: &[u8], version: Version, output: &mut Output) -> Result<(), Failure> {
    let mut written = Map::new();
    insert_bytes(&mut written, "key", key);
    written.insert("version".to_owned(), version.to_string().into());
    output.object(written, &[version.to_string()])
}

fn no_such_key(key: &[u8]) -> Failure {
    Failure::new(Exit::NoSuchKey, format!("no such key: {}", printable(key)))
}

fn read_value() -> Result<Vec<u8>, Failure> {
    if std::io::stdin().is_terminal() {
        note("Type the value, and end it with Ctrl-D.");
    }
    let value = read_stdin(limits::VALUE_BYTES)?;
    // A script's stdin is empty, and so is the output of a command that has failed.
    if value.is_empty() {
        return Err(Failure::input(
            "no value is given and stdin is empty, so nothing was changed. `kruh put KEY ''` \
             stores an empty value, and `kruh expire KEY DURATION` changes only the expiry",
        ));
    }
    Ok(value)
}
