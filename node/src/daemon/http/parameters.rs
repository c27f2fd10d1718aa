//! A request's query string. Values are bytes, since keys are.

use std::{collections::BTreeMap, time::Duration};

use axum::http::Uri;
use bytes::Bytes;
use kruh_proto::{Error, query::Isolation};
use kruh_types::text::parse_duration;
use percent_encoding::percent_decode_str;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The parameters that have not been taken yet.
pub struct Parameters(BTreeMap<String, Bytes>);

pub fn decode(encoded: &str) -> Bytes {
    percent_decode_str(encoded).collect()
}

impl Parameters {
    pub fn parse(uri: &Uri) -> Result<Self, Error> {
        let mut parameters = BTreeMap::new();
        for pair in uri.query().unwrap_or("").split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            if parameters.insert(name.to_owned(), decode(&value.replace('+', " "))).is_some() {
                return Err(Error::invalid(format!("the parameter {name:?} is given twice")));
            }
        }
        Ok(Self(parameters))
    }

    pub fn take(&mut self, name: &str) -> Option<Bytes> {
        self.0.remove(name)
    }

    /// An empty value counts as none.
    pub fn take_non_empty(&mut self, name: &str) -> Option<Bytes> {
        self.take(name).filter(|value| !value.is_empty())
    }

    pub fn take_parsed<T, E: std::fmt::Display>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.take_non_empty(name) else { return Ok(None) };
        let text =
            str::from_utf8(&value).map_err(|_| Error::invalid(format!("{name} is not UTF-8")))?;
        parse(text).map(Some).map_err(|error| Error::invalid(format!("{name}: {error}")))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// A flag without a value is set.
    pub fn take_flag(&mut self, name: &str) -> Result<bool, Error> {
        let is_given = self.has(name);
        Ok(self.take_parsed(name, str::parse)?.unwrap_or(is_given))
    }

    /// `snapshot` is true unless it is given as false.
    pub fn take_isolation(&mut self) -> Result<Isolation, Error> {
        let wants_snapshot = self.take_parsed("snapshot", str::parse)?.unwrap_or(true);
        Ok(if wants_snapshot { Isolation::Snapshot } else { Isolation::Current })
    }

    /// Gives the timeout, which every route takes, and refuses whatever else is left: a parameter
    /// that was silently ignored could make a write do something else than was meant.
    pub fn finish(mut self) -> Result<Duration, Error> {
        let timeout = self.take_parsed("timeout", parse_duration)?;
        match self.0.into_keys().next() {
            Some(name) => Err(Error::invalid(format!("this request takes no parameter {name:?}"))),
            None => Ok(timeout.unwrap_or(DEFAULT_TIMEOUT)),
        }
    }
}
