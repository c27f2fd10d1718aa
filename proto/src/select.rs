//! SQL statements as clients send them, and the parts of them that nodes run for each other.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Page {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerRequest {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PeerResponse {}
