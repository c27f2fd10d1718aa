//! A record as an expression sees it.

use std::cell::OnceCell;

use bytes::Bytes;
use kruh_types::{Error, Scalar};

use crate::{
    Expr,
    object::{self, Member},
    row::{Meter, Row},
};

/// The value is split into fields only when one is asked for, and only that one is decoded.
pub struct Fields<'a> {
    key: &'a Bytes,
    value: &'a Bytes,
    members: OnceCell<Vec<Member<'a>>>,
    meter: Meter,
}

impl<'a> Fields<'a> {
    pub fn new(key: &'a Bytes, value: &'a Bytes) -> Self {
        Self { key, value, members: OnceCell::new(), meter: Meter::default() }
    }

    /// The bytes that expressions have looked at. After an error, their results are void.
    pub fn work(&self) -> Result<usize, Error> {
        self.meter.total()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.members().iter().map(|member| &*member.name)
    }

    /// Whether the record has this field, even if its value is null.
    pub fn has(&self, name: &str) -> bool {
        self.member(name).is_some()
    }

    /// The values of all the fields whose names differ from this one at most in ASCII case.
    pub fn spellings(&self, name: &str) -> impl Iterator<Item = Scalar> {
        let members = self.members().iter().filter(|member| member.name.eq_ignore_ascii_case(name));
        members.map(|member| member.value(self.value))
    }

    pub(crate) fn column(&self, name: &str) -> Scalar {
        self.member(name).map_or(Scalar::Null, |member| member.value(self.value))
    }

    fn member(&self, name: &str) -> Option<&Member<'a>> {
        let members = self.members();
        self.meter.spend(members.len());
        object::find(members, name)
    }

    /// A value that is no JSON object has no fields.
    fn members(&self) -> &[Member<'a>] {
        self.members.get_or_init(|| object::members(self.value).unwrap_or_default())
    }

    /// The number that the value spells, or else its text.
    fn whole_value(&self) -> Scalar {
        let number = Scalar::evident_number(object::without_byte_order_mark(self.value));
        number.unwrap_or_else(|| Scalar::Text(self.value.clone()))
    }
}

impl Row for Fields<'_> {
    fn get(&self, leaf: &Expr) -> Scalar {
        match leaf {
            Expr::Key => Scalar::Text(self.key.clone()),
            Expr::Value => self.whole_value(),
            Expr::Column(name) => self.column(name),
            _ => Scalar::Null,
        }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}
