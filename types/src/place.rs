//! Where a record stands in the order of a query.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Scalar;

/// What a record is sorted by, and its key, which breaks ties. In the order of keys, `value` is
/// null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub value: Scalar,
    pub key: Bytes,
}
