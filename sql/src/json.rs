//! JSON within SQL: paths into objects and arrays, and values as JSON.
//!
//! Text that is no JSON has nothing at any path, so one odd row fails no query.

use bytes::Bytes;
use kruh_types::{
    Scalar::{self, Boolean, Integer, Json, Null, Text},
    limits,
};

use crate::{
    convert::text,
    object::{self, Member},
    row::Meter,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JsonFunction {
    Array,
    ArrayLength,
    Extract,
    Json,
    Object,
    Quote,
    Type,
    Valid,
}

/// The columns of `json_each`.
pub(crate) const EACH_COLUMNS: [&str; 5] = ["key", "value", "type", "atom", "fullkey"];

/// `None` is null. The operands are as they are stored, so an array among them stays one.
pub(crate) fn call(function: JsonFunction, operands: &[Scalar], meter: &Meter) -> Option<Scalar> {
    match function {
        JsonFunction::Array => return Some(enclose(b'[', operands.iter().map(to_json))),
        JsonFunction::Object => {
            let member = |[name, value]: &[Scalar; 2]| {
                [&to_json(&Text(text(name).unwrap_or_default()))[..], b":", &to_json(value)]
                    .concat()
                    .into()
            };
            return Some(enclose(b'{', operands.as_chunks().0.iter().map(member)));
        }
        JsonFunction::Quote => return Some(Json(to_json(&operands[0]))),
        _ => {}
    }
    let document = document(&operands[0])?;
    let at = |path: &Scalar| follow(&document, &text(path)?, meter);
    let subject = || operands.get(1).map_or(Some(document.clone()), at);
    match function {
        JsonFunction::Extract if operands.len() == 2 => Some(value_of(&subject()?)),
        JsonFunction::Extract => {
            Some(enclose(b'[', operands[1..].iter().map(|path| at(path).unwrap_or("null".into()))))
        }
        JsonFunction::ArrayLength => {
            Some(Integer(object::elements(&subject()?).map_or(0, |all| all.len()) as i64))
        }
        JsonFunction::Type => Some(Text(type_of(&subject()?).into())),
        JsonFunction::Valid => Some(Integer(is_valid(&document).into())),
        _ => is_valid(&document).then_some(Json(document)),
    }
}

/// `->` gives the JSON that it finds, and `->>` its value.
pub(crate) fn arrow(
    left: &Scalar,
    right: &Scalar,
    gives_json: bool,
    meter: &Meter,
) -> Option<Scalar> {
    let document = document(left)?;
    let found = match right {
        Integer(index) => element(&document, *index)?,
        Text(path) if path.starts_with(b"$") => follow(&document, path, meter)?,
        name => member(&document, &text(name)?)?,
    };
    Some(if gives_json { Json(found) } else { value_of(&found).into_plain() })
}

/// The rows of `json_each`: one for each element or member, or else one for the value itself.
pub(crate) fn each(
    operands: &[Scalar],
    meter: &Meter,
) -> Option<impl Iterator<Item = Vec<Scalar>> + use<>> {
    let path = operands.get(1).map_or(Some("$".into()), text)?;
    let subject = follow(&document(&operands[0])?, &path, meter)?;
    let children: Vec<_> = if let Some(elements) = object::elements(&subject) {
        (0..).zip(elements).map(|(index, json)| (Integer(index), subject.slice_ref(json))).collect()
    } else if let Some(members) = object::members(&subject) {
        let child = |member: Member| {
            (Text(member.name.into_owned().into()), subject.slice_ref(member.json))
        };
        members.into_iter().map(child).collect()
    } else {
        is_valid(&subject).then(|| (Null, subject.clone())).into_iter().collect()
    };
    Some(children.into_iter().map(move |(key, json)| {
        let step = match &key {
            Integer(index) => format!("[{index}]").into_bytes(),
            Text(name) => [b".", &name[..]].concat(),
            _ => Vec::new(),
        };
        let value = value_of(&json);
        let atom = if matches!(value, Json(_)) { Null } else { value.clone() };
        vec![
            key,
            value,
            Text(type_of(&json).into()),
            atom,
            Text([&path[..], &step].concat().into()),
        ]
    }))
}

/// A value as JSON. Text that is not UTF-8 keeps its bytes.
pub(crate) fn to_json(value: &Scalar) -> Bytes {
    match value {
        Json(json) if is_one_value(json) => json.clone(),
        Boolean(truth) => truth.to_string().into(),
        Text(text) | Json(text) => {
            let mut json = vec![b'"'];
            for chunk in text.utf8_chunks() {
                let quoted = serde_json::Value::from(chunk.valid()).to_string();
                json.extend(&quoted.as_bytes()[1..quoted.len() - 1]);
                json.extend(chunk.invalid());
            }
            json.push(b'"');
            json.into()
        }
        other => other.number_text().unwrap_or("null".to_owned()).into(),
    }
}

/// Like a text that is joined, this stops once it is longer than a value may be.
fn enclose(opening: u8, parts: impl Iterator<Item = Bytes>) -> Scalar {
    let mut json = vec![opening];
    for part in parts {
        if json.len() > limits::VALUE_BYTES {
            break;
        }
        if json.len() > 1 {
            json.push(b',');
        }
        json.extend(part);
    }
    json.push(if opening == b'[' { b']' } else { b'}' });
    Json(json.into())
}

fn document(value: &Scalar) -> Option<Bytes> {
    let json = if let Boolean(_) = value { to_json(value) } else { text(value)? };
    Some(json.slice_ref(object::without_byte_order_mark(&json).trim_ascii()))
}

fn is_valid(json: &[u8]) -> bool {
    serde_json::from_slice::<serde::de::IgnoredAny>(json).is_ok()
}

/// Whether this can stand among other JSON without changing that. A stored array or object need not be strictly valid.
fn is_one_value(json: &[u8]) -> bool {
    is_valid(json) || object::members(json).is_some() || object::elements(json).is_some()
}

fn value_of(json: &Bytes) -> Scalar {
    let is_cut_string = json.starts_with(b"\"") && object::value_length(json) != Some(json.len());
    if is_cut_string {
        Null
    } else {
        Member { name: "".into(), json }.value(|part| json.slice_ref(part))
    }
}

fn type_of(json: &Bytes) -> &'static str {
    match value_of(json) {
        Null => "null",
        Boolean(true) => "true",
        Boolean(false) => "false",
        Json(_) if json.starts_with(b"[") => "array",
        Json(_) => "object",
        Text(_) => "text",
        Scalar::Real(_) => "real",
        _ => "integer",
    }
}

fn member(json: &Bytes, name: &[u8]) -> Option<Bytes> {
    let members = object::members(json)?;
    members
        .iter()
        .rfind(|member| member.name.as_bytes() == name)
        .map(|member| json.slice_ref(member.json))
}

/// A negative index counts from the end.
fn element(json: &Bytes, index: i64) -> Option<Bytes> {
    let elements = object::elements(json)?;
    let index = if index < 0 { index + elements.len() as i64 } else { index };
    elements.get(usize::try_from(index).ok()?).map(|element| json.slice_ref(element))
}

/// What lies at a path such as `$.a."b c"[2][#-1]`.
fn follow(json: &Bytes, path: &[u8], meter: &Meter) -> Option<Bytes> {
    let mut found = json.clone();
    let mut rest = path.strip_prefix(b"$").filter(|rest| !rest.is_empty() || is_one_value(json))?;
    while !rest.is_empty() && meter.spend(found.len()) {
        let until = |text: &[u8], ends: &[u8]| text.iter().position(|byte| ends.contains(byte));
        (found, rest) = match rest {
            [b'.', b'"', after @ ..] => {
                let end = until(after, b"\"")?;
                (member(&found, &after[..end])?, &after[end + 1..])
            }
            [b'.', after @ ..] => {
                let end = until(after, b".[").unwrap_or(after.len());
                (member(&found, &after[..end])?, &after[end..])
            }
            [b'[', after @ ..] => {
                let end = until(after, b"]")?;
                let index = str::from_utf8(&after[..end]).ok()?;
                (
                    element(&found, index.strip_prefix('#').unwrap_or(index).parse().ok()?)?,
                    &after[end + 1..],
                )
            }
            _ => return None,
        };
    }
    Some(found)
}
