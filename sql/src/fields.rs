//! A record as an expression sees it.

use std::cell::OnceCell;

use bytes::Bytes;
use kruh_types::{Error, Scalar};

use crate::{
    Expr,
    object::{self, Member},
    row::{Meter, Row},
    shape::{Shape, Spans},
};

/// The value is split into fields only when one is asked for, and only that one is decoded.
pub struct Fields<'a> {
    key: &'a [u8],
    value: &'a [u8],
    /// The same two, if texts can share their memory. Otherwise texts are copies.
    shared: Option<(&'a Bytes, &'a Bytes)>,
    /// The shape that the value is likely to have.
    shape: Option<&'a Shape>,
    members: OnceCell<Members<'a>>,
    meter: Meter,
}

enum Members<'a> {
    Parsed(Vec<Member<'a>>),
    Shaped(&'a [String], Spans),
}

impl<'a> Fields<'a> {
    pub fn new(key: &'a Bytes, value: &'a Bytes) -> Self {
        Self {
            key,
            value,
            shared: Some((key, value)),
            shape: None,
            members: OnceCell::new(),
            meter: Meter::default(),
        }
    }

    /// A record that is only lent, and that is quicker to read if its value has this shape.
    pub fn like(shape: &'a Shape, key: &'a [u8], value: &'a [u8]) -> Self {
        Self {
            key,
            value,
            shared: None,
            shape: Some(shape),
            members: OnceCell::new(),
            meter: Meter::default(),
        }
    }

    /// Whether the value had to be parsed, for lack of a shape that fits.
    pub fn was_parsed(&self) -> bool {
        matches!(self.members.get(), Some(Members::Parsed(_)))
    }

    /// Whether the value has the shape that it was likely to have.
    pub fn has_shape(&self) -> bool {
        matches!(self.members(), Members::Shaped(..))
    }

    /// The bytes that expressions have looked at. After an error, their results are void.
    pub fn work(&self) -> Result<usize, Error> {
        self.meter.total()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        let members = self.members();
        (0..members.len()).map(|place| members.name(place))
    }

    /// Whether the record has this field, even if its value is null.
    pub fn has(&self, name: &str) -> bool {
        self.place(name).is_some() || !self.nested(name).is_empty()
    }

    /// The values of all the fields whose names differ from this one at most in ASCII case.
    pub fn spellings(&self, name: &str) -> impl Iterator<Item = Scalar> {
        let spellings = self.names().enumerate().filter(|(_, own)| own.eq_ignore_ascii_case(name));
        let own = spellings.map(|(place, _)| self.value_at(place));
        own.chain(self.nested(name).into_iter().map(|(value, _)| value)).map(Scalar::into_plain)
    }

    /// The names, with dots, of the fields of the object that `outer` leads to.
    pub fn paths_within(&self, outer: &str) -> Vec<String> {
        let Scalar::Json(json) = self.column(outer) else { return Vec::new() };
        let members = object::members(&json).unwrap_or_default();
        members.iter().map(|member| format!("{outer}.{}", member.name)).collect()
    }

    pub(crate) fn column(&self, name: &str) -> Scalar {
        if let Some(place) = self.place(name) {
            return self.value_at(place);
        }
        let best = self.nested(name).into_iter().max_by_key(|(_, is_exact)| *is_exact);
        best.map_or(Scalar::Null, |(value, _)| value)
    }

    /// The values that a name with dots leads to in nested objects, each with whether it is spelt exactly so.
    fn nested(&self, path: &str) -> Vec<(Scalar, bool)> {
        let Some((first, rest)) = path.split_once('.') else { return Vec::new() };
        let outer = self.names().enumerate().filter(|(_, own)| own.eq_ignore_ascii_case(first));
        let mut found: Vec<_> =
            outer.map(|(place, own)| (self.value_at(place), own == first)).collect();
        for name in rest.split('.') {
            for (outer, is_exact) in std::mem::take(&mut found) {
                let Scalar::Json(json) = outer else { continue };
                self.meter.spend(json.len());
                let members = object::members(&json).unwrap_or_default();
                for member in members.iter().filter(|member| member.name.eq_ignore_ascii_case(name))
                {
                    found.push((
                        member.value(|part| json.slice_ref(part)),
                        is_exact && member.name == name,
                    ));
                }
            }
        }
        found
    }

    fn place(&self, name: &str) -> Option<usize> {
        let members = self.members();
        self.meter.spend(members.len());
        match members {
            Members::Parsed(members) => {
                object::find(members.iter().map(|member| &*member.name), name)
            }
            Members::Shaped(names, _) => object::find(names.iter().map(String::as_str), name),
        }
    }

    fn value_at(&self, place: usize) -> Scalar {
        match self.members() {
            Members::Parsed(members) => members[place].value(|text| self.keep(text)),
            Members::Shaped(names, spans) => {
                let json = &self.value[spans[place].start.into()..spans[place].end.into()];
                Member { name: (&names[place]).into(), json }.value(|text| self.keep(text))
            }
        }
    }

    /// A part of the value, as a text that can outlast the record.
    fn keep(&self, text: &[u8]) -> Bytes {
        self.shared.map_or_else(|| Bytes::copy_from_slice(text), |(_, value)| value.slice_ref(text))
    }

    /// A value that is no JSON object has no fields.
    fn members(&self) -> &Members<'a> {
        self.members.get_or_init(|| {
            if let Some(shape) = self.shape
                && let Some(spans) = shape.split(self.value)
            {
                return Members::Shaped(shape.names(), spans);
            }
            Members::Parsed(object::members(self.value).unwrap_or_default())
        })
    }

    /// The number that the value spells, or else its text.
    fn whole_value(&self) -> Scalar {
        let number = Scalar::evident_number(object::without_byte_order_mark(self.value));
        number.unwrap_or_else(|| Scalar::Text(self.keep(self.value)))
    }
}

impl Members<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Parsed(members) => members.len(),
            Self::Shaped(names, _) => names.len(),
        }
    }

    fn name(&self, place: usize) -> &str {
        match self {
            Self::Parsed(members) => &members[place].name,
            Self::Shaped(names, _) => &names[place],
        }
    }
}

impl Row for Fields<'_> {
    fn get(&self, leaf: &Expr) -> Scalar {
        match leaf {
            Expr::Key => Scalar::Text(
                self.shared
                    .map_or_else(|| Bytes::copy_from_slice(self.key), |(key, _)| key.clone()),
            ),
            Expr::Value => self.whole_value(),
            Expr::Column(name) => self.column(name),
            _ => Scalar::Null,
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}
