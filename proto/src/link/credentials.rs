//! What the two ends of a link prove to each other.

use std::{fmt, path::Path, sync::Arc};

use hmac::{Hmac, KeyInit, Mac};
use libp2p::{PeerId, identity::Keypair};
use sha2::Sha256;

use crate::{Error, Id};

/// The key pair by which Noise authenticates one end.
#[derive(Clone)]
pub struct Identity(pub(super) Keypair);

impl Identity {
    /// For a client, which needs no lasting name.
    pub fn generate() -> Self {
        Self(Keypair::generate_ed25519())
    }

    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(Keypair::ed25519_from_bytes(seed).expect("any 32 bytes are an Ed25519 secret key"))
    }

    pub fn id(&self) -> Id {
        node_id(self.peer_id())
    }

    pub(super) fn peer_id(&self) -> PeerId {
        self.0.public().to_peer_id()
    }
}

/// The SHA-1 of the public key, which an Ed25519 peer id holds whole.
pub(super) fn node_id(peer: PeerId) -> Id {
    Id::hash(peer.as_ref().digest())
}

/// The cluster secret. Its holders are let in, as peers and as clients.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

pub(super) type Proof = [u8; 32];

impl Secret {
    /// Whoever is dialled sees a proof and can try guesses against it at leisure.
    const SHORTEST_BYTES: usize = 16;
    const LONGEST_BYTES: usize = 4096;

    /// Takes a secret of 16 to 4,096 bytes. Space and line ends around it are ignored.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, Error> {
        let secret = secret.as_ref().trim_ascii();
        if (Self::SHORTEST_BYTES..=Self::LONGEST_BYTES).contains(&secret.len()) {
            return Ok(Self(secret.into()));
        }
        Err(Error::invalid(format!(
            "a secret has {} to {} bytes; `openssl rand -hex 32` makes one",
            Self::SHORTEST_BYTES,
            Self::LONGEST_BYTES
        )))
    }

    /// Reads the secret from a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        use std::io::Read;

        let path = path.as_ref();
        let in_file = |cause: &dyn fmt::Display| {
            Error::invalid(format!("secret file {}: {cause}", path.display()))
        };
        let mut secret = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(2 * Self::LONGEST_BYTES as u64).read_to_end(&mut secret))
            .map_err(|error| in_file(&error))?;
        Self::new(secret).map_err(|error| in_file(&error))
    }

    /// Proves to `verifier` that `prover` holds the secret. It is of no use to anyone else, since
    /// Noise has tied both ids to their keys.
    pub(super) fn prove(&self, side: &str, prover: PeerId, verifier: PeerId) -> Proof {
        self.mac(side, prover, verifier).finalize().into_bytes().into()
    }

    pub(super) fn verify(
        &self,
        side: &str,
        prover: PeerId,
        verifier: PeerId,
        proof: &Proof,
    ) -> bool {
        self.mac(side, prover, verifier).verify_slice(proof).is_ok()
    }

    fn mac(&self, side: &str, prover: PeerId, verifier: PeerId) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0)
            .expect("HMAC takes a key of any length")
            .chain_update(side)
            .chain_update(prover.to_bytes())
            .chain_update(verifier.to_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
