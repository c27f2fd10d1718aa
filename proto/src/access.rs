//! Who may do what in a cluster that has a secret.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, TableName, codec::list};

/// What a token's holder may do. Each role includes the ones before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    Read,
    Write,
    Admin,
}

/// The tables that a caller may use, and know of.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    #[default]
    AllTables,
    Tables(#[serde(deserialize_with = "list")] Vec<TableName>),
}

/// The part of a token that is not secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenId(pub u64);

/// What the cluster stores about a token. A token without a grant is refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: TokenId,
    pub role: Role,
    pub scope: Scope,
    /// Whose token it is, in its creator's words.
    pub name: String,
    pub created_ms: u64,
    pub expires_ms: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TokenOperation {
    Create { role: Role, scope: Scope, name: String, ttl_ms: Option<u64> },
    List,
    Revoke(TokenId),
}

impl Role {
    /// Fails unless this role includes `needed`.
    pub fn check(self, needed: Role) -> Result<(), Error> {
        if self >= needed {
            return Ok(());
        }
        Err(Error::denied(format!(
            "this needs the role {needed}, and the token has the role {self}"
        )))
    }
}

impl Scope {
    pub fn includes(&self, table: &str) -> bool {
        match self {
            Self::AllTables => true,
            Self::Tables(tables) => tables.iter().any(|own| own.as_str() == table),
        }
    }

    /// The error is the same whether the table exists or not.
    pub fn check(&self, table: &TableName) -> Result<(), Error> {
        if self.includes(table.as_str()) {
            return Ok(());
        }
        Err(Error::denied(format!("the token is for {self}, and not for the table \"{table}\"")))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self::Tables(tables) = self else { return f.write_str("all tables") };
        let names: Vec<_> = tables.iter().map(|table| format!("\"{table}\"")).collect();
        f.write_str(&names.join(", "))
    }
}

impl Grant {
    pub fn has_expired(&self, now_ms: u64) -> bool {
        self.expires_ms.is_some_and(|at_ms| at_ms <= now_ms)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}

impl fmt::Display for TokenId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for TokenId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match u64::from_str_radix(text, 16) {
            Ok(id) if text.len() == 16 => Ok(Self(id)),
            _ => Err(Error::invalid(
                "a token's id has 16 hexadecimal digits; `kruh token list` shows them",
            )),
        }
    }
}
