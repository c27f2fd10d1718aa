//! The one record that lists the tokens' grants.
//!
//! The record is the list of grants, followed by a list with the rest of each: the fingerprint of the secret that its
//! token was made with, and its tables. Data format 1 had only the first.

use std::io;

use bytes::Bytes;
use kruh_proto::{
    Error, OwnRecord, RecordKey,
    access::{Grant, Role, Scope, TokenId},
    codec,
    link::Secret,
};

use crate::storage::damaged;

const MAX_TOKENS: usize = 1024;
const MAX_NAME_BYTES: usize = 100;
/// With the longest names, all grants then take half of the largest value.
const MAX_TABLES: usize = 32;

/// The id, the role, the name, and when the token was made and expires.
type StoredGrant = (u64, usize, String, u64, Option<u64>);
/// The secret's fingerprint, and the tables unless the token is for all.
type StoredRest = (u64, Option<Vec<String>>);

/// The grants of the tokens that were made with the cluster's secret. A new secret ends the others.
#[derive(Default)]
pub(crate) struct GrantList {
    pub grants: Vec<Grant>,
    /// The record is of data format 1, so its tokens are taken to be made with the present secret.
    pub lacks_fingerprints: bool,
}

impl GrantList {
    pub fn decode(stored: Option<&Bytes>, secret: &Secret) -> Result<Self, Error> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        let (forms, length): (Vec<StoredGrant>, _) =
            codec::decode_front(stored).map_err(Error::unavailable)?;
        let lacks_fingerprints = length == stored.len();
        let current = secret.fingerprint();
        let rests: Vec<StoredRest> = if lacks_fingerprints {
            vec![(current, None); forms.len()]
        } else {
            codec::decode(&stored[length..]).map_err(Error::unavailable)?
        };
        let mut grants = Vec::new();
        for (form, (fingerprint, tables)) in forms.into_iter().zip(rests) {
            if fingerprint == current {
                grants.push(from_stored(form, tables).map_err(Error::unavailable)?);
            }
        }
        Ok(Self { grants, lacks_fingerprints })
    }

    pub fn encode(&self, secret: &Secret) -> Bytes {
        let fingerprint = secret.fingerprint();
        let (forms, rests): (Vec<_>, Vec<_>) =
            self.grants.iter().map(|grant| to_stored(grant, fingerprint)).unzip();
        codec::encode(&(forms, rests))
    }

    /// Tells whether the token was listed.
    pub fn remove(&mut self, id: TokenId) -> bool {
        let before = self.grants.len();
        self.grants.retain(|grant| grant.id != id);
        self.grants.len() < before
    }

    pub fn remove_expired(&mut self, now_ms: u64) {
        self.grants.retain(|grant| !grant.has_expired(now_ms));
    }

    /// Adding the same grant again changes nothing.
    pub fn add(&mut self, new: &Grant) -> Result<(), Error> {
        self.remove(new.id);
        if self.grants.len() >= MAX_TOKENS {
            return Err(Error::invalid(format!("a cluster has at most {MAX_TOKENS} tokens")));
        }
        if new.name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a token's name has at most {MAX_NAME_BYTES} bytes"
            )));
        }
        if let Scope::Tables(tables) = &new.scope {
            if !(1..=MAX_TABLES).contains(&tables.len()) {
                return Err(Error::invalid(format!(
                    "a token is for all tables, or for 1 to {MAX_TABLES}"
                )));
            }
            if new.role == Role::Admin {
                return Err(Error::invalid(
                    "a token with the role admin can make any other, so it cannot be held to tables",
                ));
            }
        }
        self.grants.push(new.clone());
        Ok(())
    }
}

pub(crate) fn grants_key() -> RecordKey {
    RecordKey::own(OwnRecord::Grants, &[])
}

/// A role is stored as its place in this list.
const STORED_ROLES: [Role; 3] = [Role::Read, Role::Write, Role::Admin];

fn to_stored(grant: &Grant, fingerprint: u64) -> (StoredGrant, StoredRest) {
    let role = STORED_ROLES.iter().position(|role| *role == grant.role).expect("each is listed");
    let tables = match &grant.scope {
        Scope::AllTables => None,
        Scope::Tables(tables) => Some(tables.iter().map(ToString::to_string).collect()),
    };
    (
        (grant.id.0, role, grant.name.clone(), grant.created_ms, grant.expires_ms),
        (fingerprint, tables),
    )
}

fn from_stored(
    (id, role, name, created_ms, expires_ms): StoredGrant,
    tables: Option<Vec<String>>,
) -> io::Result<Grant> {
    let role = *STORED_ROLES.get(role).ok_or_else(|| damaged("a token's role"))?;
    let scope = match tables {
        None => Scope::AllTables,
        Some(names) => {
            let tables: Result<_, Error> = names.into_iter().map(TryInto::try_into).collect();
            Scope::Tables(tables.map_err(damaged)?)
        }
    };
    Ok(Grant { id: TokenId(id), role, scope, name, created_ms, expires_ms })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_of_format_1_are_kept_until_the_next_change_of_the_secret() {
        let [present, next] = ["a", "b"].map(|letter| Secret::new(letter.repeat(16)).unwrap());
        // One grant: id 7, the role `write`, the name "x", made at 1 and ending at 2.
        let released = Bytes::from_static(&[1, 7, 1, 1, b'x', 1, 1, 2]);
        let list = GrantList::decode(Some(&released), &present).unwrap();
        let (id, role, name) = (TokenId(7), Role::Write, "x".to_owned());
        assert_eq!(
            list.grants,
            [Grant { id, role, scope: Scope::AllTables, name, created_ms: 1, expires_ms: Some(2) }]
        );
        assert!(list.lacks_fingerprints);

        let upgraded = list.encode(&present);
        assert_eq!(GrantList::decode(Some(&upgraded), &present).unwrap().grants, list.grants);
        assert_eq!(GrantList::decode(Some(&upgraded), &next).unwrap().grants, []);
    }

    #[test]
    fn a_tokens_tables_keep_their_stored_bytes() {
        let secret = Secret::new("a".repeat(16)).unwrap();
        let fingerprint = codec::encode(&secret.fingerprint());
        // One grant as above, and then its fingerprint and the table "t".
        let stored =
            [&[1, 7, 1, 1, b'x', 1, 1, 2, 1], &fingerprint[..], &[1, 1, 1, b't']].concat().into();
        let list = GrantList::decode(Some(&stored), &secret).unwrap();
        assert_eq!(list.grants[0].scope, Scope::Tables(vec!["t".parse().unwrap()]));
        assert_eq!(list.encode(&secret), stored);
    }
}
