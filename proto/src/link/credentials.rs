//! What the two ends of a link prove to each other.

use std::{fmt, io::Read, path::Path, str::FromStr, sync::Arc};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::identity::PublicKey;
use crate::{Error, access::TokenId};

/// The cluster secret. Its holders are let in, as peers and as clients.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

pub(super) type Proof = [u8; 32];

impl Secret {
    /// A short secret could be guessed offline by whoever is dialled and so sees a proof.
    const MIN_BYTES: usize = 16;
    const MAX_BYTES: usize = 4096;

    /// Takes a secret of 16 to 4,096 bytes. Space and line ends around it are ignored.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, Error> {
        let secret = secret.as_ref().trim_ascii();
        if String::from_utf8_lossy(secret).parse::<Token>().is_ok() {
            return Err(Error::denied("this is a token (--token-file), and not the secret"));
        }
        if (Self::MIN_BYTES..=Self::MAX_BYTES).contains(&secret.len()) {
            return Ok(Self(secret.into()));
        }
        Err(Error::invalid(format!(
            "a secret has {} to {} bytes; `kruh secret create FILE` makes one",
            Self::MIN_BYTES,
            Self::MAX_BYTES
        )))
    }

    /// Reads the secret from a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        read_file("secret", path.as_ref(), |bytes| Self::new(bytes))
    }

    /// Derives the token with this id, which reveals nothing of the secret.
    #[doc(hidden)]
    pub fn token(&self, id: TokenId) -> Token {
        let key = self.token_mac(id).finalize().into_bytes();
        Token { id, key: Self(key[..].into()) }
    }

    /// Whether `token` was made from this secret. The token may have been revoked since.
    #[doc(hidden)]
    pub fn has_made(&self, token: &Token) -> bool {
        self.token_mac(token.id).verify_slice(&token.key.0).is_ok()
    }

    /// Tells secrets apart, without being of any use as a key.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> u64 {
        let mac = self.begin_mac("kruh fingerprint").finalize().into_bytes();
        u64::from_be_bytes(*mac.first_chunk().expect("an HMAC has 32 bytes"))
    }

    /// Proves to `verifier` that `prover` holds the secret. The proof is of no use to anyone else,
    /// since TLS has shown that each end holds its key.
    pub(super) fn prove(&self, side: &str, prover: PublicKey, verifier: PublicKey) -> Proof {
        self.mac(side, prover, verifier).finalize().into_bytes().into()
    }

    pub(super) fn verify(
        &self,
        side: &str,
        prover: PublicKey,
        verifier: PublicKey,
        proof: &Proof,
    ) -> bool {
        self.mac(side, prover, verifier).verify_slice(proof).is_ok()
    }

    fn mac(&self, side: &str, prover: PublicKey, verifier: PublicKey) -> Hmac<Sha256> {
        self.begin_mac(side).chain_update(prover.0).chain_update(verifier.0)
    }

    fn token_mac(&self, id: TokenId) -> Hmac<Sha256> {
        self.begin_mac("kruh token").chain_update(id.0.to_be_bytes())
    }

    fn begin_mac(&self, purpose: &str) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(purpose)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Lets a client in with one role. `kruh token create` makes one.
#[derive(Debug, Clone)]
pub struct Token {
    id: TokenId,
    key: Secret,
}

impl Token {
    /// Lets a scanner for leaked secrets recognise a token.
    const PREFIX: &str = "kruh_";
    const KEY_BYTES: usize = 32;

    /// Reads the token from a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        read_file("token", path.as_ref(), |bytes| String::from_utf8_lossy(bytes).parse())
    }

    #[doc(hidden)]
    pub fn id(&self) -> TokenId {
        self.id
    }

    /// The text for the token's holder. `Token` is not `Display`, so that the text gets into no log
    /// by accident.
    #[doc(hidden)]
    pub fn reveal(&self) -> String {
        format!("{}{}_{}", Self::PREFIX, self.id, hex::encode(&self.key.0))
    }
}

/// Space and line ends around the token are ignored.
impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |text: &str| {
            let (id, key) = text.strip_prefix(Self::PREFIX)?.split_once('_')?;
            let key = hex::decode(key).ok().filter(|key| key.len() == Self::KEY_BYTES)?;
            let token = Self { id: id.parse().ok()?, key: Secret(key.into()) };
            (token.reveal() == text).then_some(token)
        };
        if text.trim().is_empty() {
            return Err(Error::invalid("the token is empty"));
        }
        parse(text.trim())
            .ok_or_else(|| Error::denied("this is not a token; `kruh token create` makes one"))
    }
}

/// What one end of a link proves that it holds.
#[derive(Debug, Clone)]
pub struct Pass {
    pub(super) key: Secret,
    /// `None` if the key is the cluster secret itself.
    pub(super) token: Option<TokenId>,
}

impl From<Secret> for Pass {
    fn from(key: Secret) -> Self {
        Self { key, token: None }
    }
}

impl From<Token> for Pass {
    fn from(Token { id, key }: Token) -> Self {
        Self { key, token: Some(id) }
    }
}

fn read_file<T>(
    what: &str,
    path: &Path,
    parse: impl FnOnce(&[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(2 * Secret::MAX_BYTES as u64).read_to_end(&mut bytes));
    let parsed = match read {
        Ok(_) => parse(&bytes),
        Err(error) => Err(Error::invalid(error)),
    };
    parsed.map_err(|error| {
        // A token given in place of its file's name must not be printed.
        let name = path.display().to_string();
        let name = if name.parse::<Token>().is_ok() { "(give the name of a file)" } else { &name };
        Error::new(error.kind(), format!("{what} file {name}: {error}"))
    })
}
