//! The JSON form of a transaction and of its answer, which HTTP and the CLI share.

use std::{collections::BTreeMap, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use kruh_types::text::{insert_bytes, json_with_number, parse_duration, record_json, time_at};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, value::RawValue};

use super::{Action, Add, Outcome, Step, too_many_steps};
use crate::{Condition, Error, ErrorKind, Expiry, Key, Scalar, TableName, client::Put, limits};

/// More than any kind of step takes.
const MAX_FIELDS: usize = 32;

/// Reads `{"steps": […]}`. A step that names no table is in `default_table`.
pub fn parse_steps(text: &[u8], default_table: &TableName) -> Result<Vec<Step>, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, expecting = r#"{"steps": […]}"#)]
    struct Document<'a> {
        #[serde(borrow)]
        steps: StepTexts<'a>,
    }

    if text.len() > limits::TXN_JSON_BYTES {
        return Err(text_too_large());
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    // Serde would also take an array for a struct.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid(r#"a transaction is a JSON object: {"steps": […]}"#));
    }
    let Document { steps: StepTexts(texts) } = serde_json::from_slice(text)
        .map_err(|error| Error::invalid(format!("cannot read the transaction: {error}")))?;
    if texts.len() > limits::TXN_STEPS {
        return Err(too_many_steps());
    }
    let mut steps = Vec::new();
    for (number, text) in (0..).zip(texts) {
        let in_step = |error: Error| {
            Error::new(error.kind(), format!("step {number}: {error}")).in_step(number)
        };
        steps.push(parse_step(text, default_table).map_err(in_step)?);
    }
    Ok(steps)
}

/// Reads `{"records": […]}`, in which each has the fields of a `put` but for its table and condition.
pub fn parse_records(text: &[u8]) -> Result<Vec<Put>, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, expecting = r#"{"records": […]}"#)]
    struct Document<'a> {
        #[serde(borrow)]
        records: StepTexts<'a>,
    }

    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let Document { records: StepTexts(texts) } = serde_json::from_slice(text)
        .map_err(|error| Error::invalid(format!("cannot read the records: {error}")))?;
    if texts.len() > limits::BATCH_RECORDS {
        let cause = format!("a request has at most {} records", limits::BATCH_RECORDS);
        return Err(Error::new(ErrorKind::TooLarge, cause));
    }
    let mut records = Vec::new();
    for (number, text) in texts.into_iter().enumerate() {
        let in_record =
            |error: Error| Error::new(error.kind(), format!("record {number}: {error}"));
        records.push(parse_record(text).map_err(in_record)?);
    }
    Ok(records)
}

fn parse_record(text: &RawValue) -> Result<Put, Error> {
    let mut fields: Fields = serde_json::from_str(text.get()).map_err(without_place)?;
    let key = fields.take_key("key")?.ok_or_else(|| missing("a record", "key"))?;
    let value = fields.take_bytes("value")?.ok_or_else(|| missing("a record", "value"))?;
    let expiry = fields.take_ttl()?;
    match fields.0.keys().next() {
        Some(name) => Err(Error::invalid(format!("a record takes no field {name:.64?}"))),
        None => Ok((key.try_into()?, value, expiry)),
    }
}

pub fn text_too_large() -> Error {
    let cause = format!("a request's JSON has at most {} MiB", limits::TXN_JSON_BYTES >> 20);
    Error::new(ErrorKind::TooLarge, cause)
}

/// Writes `{"results": […]}`. The result is text, since a [`Value`] cannot hold every number.
pub fn format_results(steps: &[Step], outcomes: &[Outcome]) -> String {
    let results = steps.iter().zip(outcomes).map(|(step, outcome)| format_result(step, outcome));
    format!(r#"{{"results":[{}]}}"#, results.collect::<Vec<_>>().join(","))
}

fn format_result(step: &Step, outcome: &Outcome) -> String {
    let key = step.key.bytes();
    let mut object = Map::new();
    let name = if step.action == Action::CheckPrefixAbsent { "prefix" } else { "key" };
    insert_bytes(&mut object, name, key);
    match outcome {
        Outcome::Found(None) => return Value::Null.to_string(),
        Outcome::Found(Some(live)) => {
            object = record_json(key, &live.value, live.version, live.expires_ms.map(time_at));
        }
        Outcome::Done => {}
        Outcome::Written(version) | Outcome::Added(version, _) => {
            object.insert("version".to_owned(), version.to_string().into());
        }
    }
    match outcome {
        Outcome::Added(_, number) => {
            json_with_number(object, "number", number.number_text().as_deref().unwrap_or("null"))
        }
        _ => Value::from(object).to_string(),
    }
}

fn parse_step(text: &RawValue, default_table: &TableName) -> Result<Step, Error> {
    let mut fields: Fields = serde_json::from_str(text.get()).map_err(without_place)?;
    let op: String = fields.take("op", "text")?.ok_or_else(|| missing("a step", "op"))?;
    let table = match fields.take::<String>("table", "text")? {
        Some(name) => name.parse()?,
        None => default_table.clone(),
    };
    fields.check_names(&op)?;
    let mut key = fields.take_key("key")?;
    let mut condition = fields.take_condition()?;
    let action = match op.as_str() {
        "get" => Action::Get,
        "check" => match fields.take_key("prefix")? {
            None => Action::Check,
            Some(prefix) if prefix.is_empty() => {
                return Err(Error::invalid("prefix must not be empty"));
            }
            Some(prefix) if key.is_none() && condition == Some(Condition::Absent) => {
                key = Some(prefix);
                condition = None;
                Action::CheckPrefixAbsent
            }
            Some(_) => return Err(Error::invalid("prefix goes with if_absent, and without key")),
        },
        "put" => {
            let value = fields.take_bytes("value")?.ok_or_else(|| missing("a put", "value"))?;
            Action::Put(value, fields.take_ttl()?)
        }
        "delete" => Action::Delete,
        "expire" => Action::Expire(fields.take_ttl()?),
        "add" => Action::Add(Box::new(Add {
            by: fields.take_number("by")?.ok_or_else(|| missing("an add", "by"))?,
            field: fields.take("field", "text")?,
            min: fields.take_number("min")?,
            max: fields.take_number("max")?,
            expiry: fields.take_ttl()?,
            is_strict: false,
        })),
        _ => return Err(unknown_op()),
    };

    let key = Key::try_from(key.ok_or_else(|| missing("a step", "key"))?)?;
    Ok(Step { table, key, condition, action })
}

fn unknown_op() -> Error {
    Error::invalid("op is one of get, check, put, delete, add and expire")
}

fn missing(subject: &str, field: &str) -> Error {
    Error::invalid(format!("{subject} needs the field {field:?}"))
}

/// The line and column would count from the start of the step, and so mislead.
fn without_place(error: serde_json::Error) -> Error {
    let message = error.to_string();
    Error::invalid(message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause))
}

/// The fields of a step that have not been taken yet. Any that the step does not take is refused, and so is
/// `null`, since a condition or a bound that was ignored would let the wrong write through.
struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl Fields<'_> {
    fn check_names(&self, op: &str) -> Result<(), Error> {
        let own: &[&str] = match op {
            "get" | "delete" => &[],
            "check" => &["prefix", "prefix_base64"],
            "put" => &["value", "value_base64", "ttl"],
            "add" => &["by", "field", "min", "max", "ttl"],
            "expire" => &["ttl"],
            _ => return Err(unknown_op()),
        };
        let conditions: &[&str] =
            if op == "get" { &[] } else { &["if_version", "if_absent", "if_present"] };
        let names = [&["key", "key_base64"], own, conditions].concat();
        match self.0.keys().find(|name| !names.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(format!("{op} takes no field {name:.64?}"))),
            None => Ok(()),
        }
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<Option<T>, Error> {
        let Some(json) = self.0.remove(name) else { return Ok(None) };
        let value = serde_json::from_str(json.get());
        value.map(Some).map_err(|_| Error::invalid(format!("{name} must be {kind}")))
    }

    /// A string's content, or any other JSON as it is written.
    fn take_text(&mut self, name: &str) -> Result<Option<String>, Error> {
        match self.0.get(name).map(|json| json.get()) {
            None => Ok(None),
            Some("null") => Err(Error::invalid(format!("{name} must not be null"))),
            Some(json) if json.starts_with('"') => self.take(name, "valid Unicode"),
            Some(_) => Ok(self.0.remove(name).map(|json| json.get().to_owned())),
        }
    }

    /// The field `name`, or `name_base64`.
    fn take_bytes(&mut self, name: &str) -> Result<Option<Bytes>, Error> {
        let encoded_name = format!("{name}_base64");
        match (self.take_text(name)?, self.take::<String>(&encoded_name, "text")?) {
            (text, None) => Ok(text.map(Bytes::from)),
            (None, Some(encoded)) => match BASE64_STANDARD.decode(encoded) {
                Ok(bytes) => Ok(Some(bytes.into())),
                Err(error) => Err(Error::invalid(format!("{encoded_name} is not base64: {error}"))),
            },
            (Some(_), Some(_)) => {
                Err(Error::invalid(format!("give {name} or {encoded_name}, not both")))
            }
        }
    }

    /// A key may be an integer. Any other JSON has many spellings, each of which would be another key.
    fn take_key(&mut self, name: &str) -> Result<Option<Bytes>, Error> {
        let is_integer =
            |json: &str| json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        match self.0.get(name).map(|json| json.get()) {
            Some(json) if !json.starts_with('"') && !is_integer(json) => {
                Err(Error::invalid(format!("{name} must be text or an integer")))
            }
            _ => self.take_bytes(name),
        }
    }

    /// A number may be in quotes, since many languages cannot write a large one exactly.
    fn take_number(&mut self, name: &str) -> Result<Option<Scalar>, Error> {
        let Some(text) = self.take_text(name)? else { return Ok(None) };
        let number = Scalar::number(text.as_bytes());
        number.map(Some).ok_or_else(|| Error::invalid(format!("{name} must be a number")))
    }

    fn take_ttl(&mut self) -> Result<Option<Expiry>, Error> {
        let Some(text) = self.take_text("ttl")? else { return Ok(None) };
        let expiry = parse_duration(&text).and_then(Expiry::after);
        expiry.map(Some).map_err(|error| Error::invalid(format!("ttl: {error}")))
    }

    fn take_condition(&mut self) -> Result<Option<Condition>, Error> {
        let mut conditions = Vec::new();
        if let Some(version) = self.take("if_version", r#"a version, such as "2.1.7""#)? {
            conditions.push(Condition::Version(version));
        }
        for (name, condition) in
            [("if_absent", Condition::Absent), ("if_present", Condition::Present)]
        {
            match self.take(name, "true")? {
                Some(true) => conditions.push(condition),
                // Some would mean no condition by this, and some the opposite one.
                Some(false) => {
                    return Err(Error::invalid(format!("{name} must be true, or be left out")));
                }
                None => {}
            }
        }
        if conditions.len() > 1 {
            return Err(Error::invalid("give only one of if_version, if_absent and if_present"));
        }
        Ok(conditions.pop())
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"an object, such as {"op": "get", "key": "a"}"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, json)) = map.next_entry::<String, _>()? {
            if self.0.contains_key(&name) {
                return Err(de::Error::custom(format!("the field {name:.64?} is given twice")));
            }
            if self.0.len() == MAX_FIELDS {
                return Err(de::Error::custom("it has too many fields"));
            }
            self.0.insert(name, json);
        }
        Ok(self)
    }
}

/// The text of each step, up to one more than a transaction may have.
struct StepTexts<'a>(Vec<&'a RawValue>);

impl<'de: 'a, 'a> Deserialize<'de> for StepTexts<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de: 'a, 'a> Visitor<'de> for StepTexts<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of steps")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut steps: A) -> Result<Self, A::Error> {
        while self.0.len() <= limits::TXN_STEPS
            && let Some(step) = steps.next_element()?
        {
            self.0.push(step);
        }
        while steps.next_element::<IgnoredAny>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Version, txn::Transaction};

    fn parse(steps: &str) -> Result<Vec<Step>, Error> {
        let text = format!("\u{feff} {{\"steps\": [{steps}]}}");
        let steps = parse_steps(text.as_bytes(), &"default".parse().unwrap())?;
        Transaction { steps: steps.clone(), id: None }.check().map(|()| steps)
    }

    #[test]
    fn values_and_numbers_keep_their_digits() {
        let steps = parse(
            r#"{"op": "put", "key": 7, "table": "T", "value": {"n": 1.10}, "ttl": 2, "if_absent": true},
               {"op": "add", "key_base64": "/w==", "by": "18446744073709551616", "min": -0.5}"#,
        )
        .unwrap();
        let put = Action::Put(r#"{"n": 1.10}"#.into(), Some(Expiry::AfterMs(2000)));
        let (table, key) = ("t".parse().unwrap(), Key::new(b"7").unwrap());
        assert_eq!(steps[0], Step { table, key, condition: Some(Condition::Absent), action: put });
        let Action::Add(add) = &steps[1].action else { panic!("{steps:?}") };
        assert_eq!(add.min, Some(Scalar::Real(-0.5)));
        assert_eq!(
            format_results(&steps, &[Outcome::Done, Outcome::Added(Version::ZERO, add.by.clone())]),
            r#"{"results":[{"key":"7"},{"key_base64":"/w==","version":"0.0.0","number":18446744073709551616}]}"#
        );
    }

    #[test]
    fn a_step_that_could_be_misread_is_refused_by_its_number() {
        for (step, cause) in [
            (r#"{"op": "put", "key": "a", "value": "", "if_verison": "1.1.1"}"#, "if_verison"),
            (r#"{"op": "put", "key": "a", "value": "", "if_version": null}"#, "a version"),
            (r#"{"op": "put", "key": "a", "value": null}"#, "null"),
            (r#"{"op": "put", "key": "a", "value": "", "ttl": "soon"}"#, "ttl: "),
            (r#"{"op": "put", "key": "a", "key": "b", "value": ""}"#, "twice"),
            (r#"{"op": "put", "key": "a"}"#, "needs the field \"value\""),
            (r#"{"op": "get", "key": "a", "if_present": true}"#, "takes no field"),
            (r#"{"op": "get", "key": "a", "key_base64": "YQ=="}"#, "not both"),
            (r#"{"op": "delete", "key": "a", "if_absent": true, "if_present": true}"#, "only one"),
            (r#"{"op": "delete", "prefix": "a"}"#, "takes no field"),
            (r#"{"op": "check", "key": "a"}"#, "needs a condition"),
            (r#"{"op": "delete", "key": "a", "if_absent": false}"#, "must be true"),
            (r#"{"op": "delete", "key": {"id": 1}}"#, "text or an integer"),
            (r#"{"op": "delete", "key": 1.0}"#, "text or an integer"),
            (r#"{"op": "put", "key": "a", "vaule": ""}"#, "vaule"),
            (r#"{"op": "check", "prefix": "", "if_absent": true}"#, "not be empty"),
            (r#"{"op": "check", "prefix": "a", "if_present": true}"#, "goes with if_absent"),
            (r#"{"op": "add", "key": "a", "by": 1e999}"#, "finite"),
            (r#"{"op": "add", "key": "a", "by": true}"#, "a number"),
            (r#"{"op": "add", "key": "a", "by": 1, "min": 2, "max": 1}"#, "above"),
            (r#"{"op": "swap", "key": "a"}"#, "op is one of"),
            ("[]", "an object"),
        ] {
            let error = parse(&format!(r#"{{"op": "get", "key": "a"}}, {step}"#)).unwrap_err();
            assert!(error.to_string().contains(cause), "{step}: {error}");
            assert_eq!((error.kind(), error.step()), (ErrorKind::Invalid, Some(1)), "{step}");
        }
    }

    #[test]
    fn the_limits_are_exact() {
        let gets = |count| parse(&vec![r#"{"op":"get","key":"a"}"#; count].join(","));
        assert!(gets(limits::TXN_STEPS).is_ok());
        assert_eq!(gets(limits::TXN_STEPS + 1).unwrap_err().kind(), ErrorKind::TooLarge);
        assert_eq!(gets(0).unwrap_err().kind(), ErrorKind::Invalid);

        let puts = |value_bytes| {
            let put = format!(r#"{{"op":"put","key":"a","value":"{}"}}"#, "x".repeat(value_bytes));
            parse(&vec![put; 8].join(",")).map(drop)
        };
        assert_eq!(puts(limits::TXN_BYTES / 8 - 1), Ok(()));
        assert_eq!(puts(limits::TXN_BYTES / 8).unwrap_err().kind(), ErrorKind::TooLarge);
    }
}
