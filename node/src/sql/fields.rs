//! A record as an expression sees it.

use std::{borrow::Cow, cell::OnceCell, fmt};

use bytes::Bytes;
use kruh_proto::{Error, Scalar};
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;

use super::{
    Node,
    row::{Meter, Row},
};

/// The value is split into fields only when one is asked for, and only that one is decoded.
pub(crate) struct Fields<'a> {
    key: &'a Bytes,
    value: &'a Bytes,
    object: OnceCell<Object<'a>>,
    meter: Meter,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Default)]
struct Object<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn new(key: &'a Bytes, value: &'a Bytes) -> Self {
        Self { key, value, object: OnceCell::new(), meter: Meter::default() }
    }

    /// The bytes that expressions have looked at. If it fails, their results are void.
    pub fn work(&self) -> Result<usize, Error> {
        self.meter.total()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.object().0.iter().map(|(name, _)| &*name.0)
    }

    /// A field whose value is null is there too.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// The values of all the fields whose names differ from this one at most in ASCII case.
    pub fn spellings(&self, name: &str) -> impl Iterator<Item = Scalar> {
        let fields = self.object().0.iter().filter(|(field, _)| field.0.eq_ignore_ascii_case(name));
        fields.map(|(_, raw)| self.decode(raw))
    }

    pub(super) fn column(&self, name: &str) -> Scalar {
        self.raw(name).map_or(Scalar::Null, |raw| self.decode(raw))
    }

    /// Booleans are 1 and 0, and arrays and objects are their JSON text.
    fn decode(&self, raw: &RawValue) -> Scalar {
        let json = raw.get();
        let in_place = |text: &str| Scalar::Text(self.value.slice_ref(text.as_bytes()));
        match json {
            "null" => Scalar::Null,
            "true" => Scalar::Integer(1),
            "false" => Scalar::Integer(0),
            _ if json.starts_with('"') => match serde_json::from_str(json) {
                Ok(Text(Cow::Borrowed(text))) => in_place(text),
                Ok(Text(Cow::Owned(text))) => Scalar::Text(text.into()),
                Err(_) => in_place(json),
            },
            _ => Scalar::number(json.as_bytes()).unwrap_or_else(|| in_place(json)),
        }
    }

    /// The field of exactly this name, or else one that differs only in ASCII case.
    fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.meter.spend(self.object().0.len());
        let fields = || self.object().0.iter().rev();
        let exact = fields().find(|(field, _)| field.0 == name);
        exact
            .or_else(|| fields().find(|(field, _)| field.0.eq_ignore_ascii_case(name)))
            .map(|(_, raw)| *raw)
    }

    /// A value that is no JSON object has no fields.
    fn object(&self) -> &Object<'a> {
        self.object.get_or_init(|| serde_json::from_slice(self.value).unwrap_or_default())
    }
}

impl Row for Fields<'_> {
    fn get(&self, leaf: &Node) -> Scalar {
        match leaf {
            Node::Key => Scalar::Text(self.key.clone()),
            Node::Value => Scalar::number_or_text(self.value.clone()),
            Node::Column(name) => self.column(name),
            _ => Scalar::Null,
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: de::MapAccess<'de>>(
                self,
                mut fields: A,
            ) -> Result<Object<'de>, A::Error> {
                std::iter::from_fn(|| fields.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Object)
            }
        }

        deserializer.deserialize_map(Visitor)
    }
}
