//! The one record that lists the tokens' grants.
//!
//! The record is the list of grants, followed by the list of the fingerprints of the secrets that their
//! tokens were made with. Data format 1 had only the first.

use std::io;

use bytes::Bytes;
use kruh_proto::{
    Error, OwnRecord, RecordKey,
    access::{Grant, Role, TokenId},
    codec,
    link::Secret,
};

use crate::storage::{Form, Stored, damaged};

const MAX_TOKENS: usize = 1024;
const MAX_NAME_BYTES: usize = 100;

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
        let (forms, length): (Form<Vec<Grant>>, _) =
            codec::decode_front(stored).map_err(Error::unavailable)?;
        let all = Vec::<Grant>::from_form(forms).map_err(Error::unavailable)?;
        if length == stored.len() {
            return Ok(Self { grants: all, lacks_fingerprints: true });
        }
        let fingerprints: Vec<u64> =
            codec::decode(&stored[length..]).map_err(Error::unavailable)?;
        let current = secret.fingerprint();
        let mut grants = Vec::new();
        for (grant, fingerprint) in all.into_iter().zip(fingerprints) {
            if fingerprint == current {
                grants.push(grant);
            }
        }
        Ok(Self { grants, lacks_fingerprints: false })
    }

    pub fn encode(&self, secret: &Secret) -> Bytes {
        let fingerprints = vec![secret.fingerprint(); self.grants.len()];
        codec::encode(&(self.grants.to_form(), fingerprints))
    }

    pub fn find(&self, id: TokenId) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.id == id)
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
        self.grants.push(new.clone());
        Ok(())
    }
}

pub(crate) fn grants_key() -> RecordKey {
    RecordKey::own(OwnRecord::Grants, &[])
}

/// A role is stored as its place in this list.
const STORED_ROLES: [Role; 3] = [Role::Read, Role::Write, Role::Admin];

impl Stored for Grant {
    type Form = (u64, usize, String, u64, Option<u64>);

    fn to_form(&self) -> Self::Form {
        let role = STORED_ROLES.iter().position(|role| *role == self.role).expect("each is listed");
        (self.id.0, role, self.name.clone(), self.created_ms, self.expires_ms)
    }

    fn from_form((id, role, name, created_ms, expires_ms): Self::Form) -> io::Result<Self> {
        let role = *STORED_ROLES.get(role).ok_or_else(|| damaged("a token's role"))?;
        Ok(Self { id: TokenId(id), role, name, created_ms, expires_ms })
    }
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
        assert_eq!(list.grants, [Grant { id, role, name, created_ms: 1, expires_ms: Some(2) }]);
        assert!(list.lacks_fingerprints);

        let upgraded = list.encode(&present);
        assert_eq!(GrantList::decode(Some(&upgraded), &present).unwrap().grants, list.grants);
        assert_eq!(GrantList::decode(Some(&upgraded), &next).unwrap().grants, []);
    }
}
