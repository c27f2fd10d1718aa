//! The Ed25519 key pair by which TLS authenticates one end of a link.

use std::sync::Arc;

use tokio_rustls::rustls::{crypto::ring::sign::any_eddsa_type, sign::CertifiedKey};

use crate::Id;

/// What comes before the key's 32 bytes in PKCS #8, and in a `SubjectPublicKeyInfo` (RFC 8410).
const PRIVATE_KEY_START: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_KEY_START: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
/// The same in libp2p's encoding. Ids are stored, so they stay the hashes of that one.
const HASHED_KEY_START: &[u8] = b"\x08\x01\x12\x20";

#[derive(Clone)]
pub struct Identity {
    #[cfg(feature = "first-release")]
    pub(super) seed: [u8; 32],
    pub(super) key_pair: Arc<CertifiedKey>,
    pub(super) public_key: PublicKey,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct PublicKey(pub [u8; 32]);

impl Identity {
    /// For a client, which needs no lasting name.
    pub fn generate() -> Self {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).expect("the system has a source of randomness");
        Self::from_seed(seed)
    }

    pub fn from_seed(seed: [u8; 32]) -> Self {
        let private_key = any_eddsa_type(&[PRIVATE_KEY_START, &seed].concat().into())
            .expect("any 32 bytes are an Ed25519 secret key");
        let der = private_key.public_key().expect("it can be derived").to_vec();
        Self {
            #[cfg(feature = "first-release")]
            seed,
            public_key: PublicKey::from_der(&der).expect("it is an Ed25519 key"),
            key_pair: CertifiedKey::new(vec![der.into()], private_key).into(),
        }
    }

    pub fn id(&self) -> Id {
        self.public_key.node_id()
    }
}

impl PublicKey {
    /// `None` unless this is an Ed25519 key.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        der.strip_prefix(PUBLIC_KEY_START)?.try_into().ok().map(Self)
    }

    pub fn node_id(self) -> Id {
        Id::hash_parts(&[HASHED_KEY_START, &self.0])
    }
}
