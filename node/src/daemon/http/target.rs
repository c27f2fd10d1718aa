//! The table and the key that a request names.

use axum::{extract::FromRequestParts, http::request::Parts};
use kruh_proto::{Error, Key, TableName};

use super::{Parameters, Problem, parameters::decode};

/// What the path and the query string name. Axum's own extractors would insist on UTF-8.
pub struct Target {
    pub table: TableName,
    pub key: Option<Key>,
    pub parameters: Parameters,
}

impl<S: Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        // The segments are "", "v1", "tables", the table, "keys" and the key.
        let mut segments = parts.uri.path().splitn(6, '/').map(decode);
        let table = String::from_utf8_lossy(&segments.nth(3).unwrap_or_default()).parse()?;
        let mut parameters = Parameters::parse(&parts.uri)?;
        let in_path = segments.nth(1);
        let as_parameter = parameters.take("key");
        if as_parameter.is_some() && in_path.as_ref().is_some_and(|key| !key.is_empty()) {
            return Err(Error::invalid("the key is given both in the path and as ?key=").into());
        }
        let key = as_parameter.or(in_path).map(Key::try_from).transpose()?;
        Ok(Self { table, key, parameters })
    }
}

impl Target {
    pub fn take_key(&mut self) -> Result<Key, Error> {
        self.key.take().ok_or_else(|| Error::invalid("no key is given"))
    }

    pub fn without_key(self) -> Result<(TableName, Parameters), Error> {
        match self.key {
            Some(_) => Err(Error::invalid("this request takes no parameter \"key\"")),
            None => Ok((self.table, self.parameters)),
        }
    }
}
