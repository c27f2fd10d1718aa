//! The one record that lists the tokens' grants.
//!
//! It is the list of grants, followed by the list of the fingerprints of the secrets that their
//! tokens were made with. Data format 1 had only the first.

use bytes::Bytes;
use kruh_proto::{
    Error,
    access::{Grant, TokenId},
    codec,
    link::Secret,
};

const MOST_TOKENS: usize = 1024;
const NAME_BYTES: usize = 100;

/// The grants of the tokens that were made with the cluster's secret. A new secret ends the others.
#[derive(Default)]
pub(super) struct GrantList {
    pub grants: Vec<Grant>,
    /// It is of data format 1, so its tokens are taken to be made with the present secret.
    pub lacks_fingerprints: bool,
}

impl GrantList {
    pub fn decode(stored: Option<&Bytes>, secret: &Secret) -> Result<Self, Error> {
        let Some(stored) = stored else { return Ok(Self::default()) };
        let (all, length): (Vec<Grant>, _) =
            codec::decode_front(stored).map_err(Error::unavailable)?;
        if length == stored.len() {
            return Ok(Self { grants: all, lacks_fingerprints: true });
        }
        let fingerprints: Vec<u64> =
            codec::decode(&stored[length..]).map_err(Error::unavailable)?;
        let (current, mut grants) = (secret.fingerprint(), Vec::new());
        for (grant, fingerprint) in all.into_iter().zip(fingerprints) {
            if fingerprint == current {
                grants.push(grant);
            }
        }
        Ok(Self { grants, lacks_fingerprints: false })
    }

    pub fn encode(&self, secret: &Secret) -> Bytes {
        codec::encode(&(&self.grants, vec![secret.fingerprint(); self.grants.len()]))
    }

    pub fn find(&self, id: TokenId) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.id == id)
    }

    /// Tells whether it was listed.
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
        if self.grants.len() >= MOST_TOKENS {
            return Err(Error::invalid(format!("a cluster has at most {MOST_TOKENS} tokens")));
        }
        if new.name.len() > NAME_BYTES {
            return Err(Error::invalid(format!("a token's name has at most {NAME_BYTES} bytes")));
        }
        self.grants.push(new.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kruh_proto::access::Role;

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
