//! TLS 1.3 with a raw public key (RFC 7250) at each end.
//!
//! Any Ed25519 key is accepted from whoever holds it. The handshake that follows decides who is let in.

use std::{io, net::Ipv4Addr, sync::Arc};

use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
        ServerConfig, SignatureScheme,
        client::{
            AlwaysResolvesClientRawPublicKeys, Resumption,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        },
        crypto::{
            CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key,
        },
        pki_types::{CertificateDer, ServerName, UnixTime},
        server::{
            AlwaysResolvesServerRawPublicKeys,
            danger::{ClientCertVerified, ClientCertVerifier},
        },
        version::TLS13,
    },
};

use super::{Identity, identity::PublicKey, transport::Socket};

pub(super) async fn connect<S: Socket>(
    socket: S,
    identity: &Identity,
) -> io::Result<(PublicKey, TlsStream<S>)> {
    let (provider, verifier) = cryptography();
    let own_key = AlwaysResolvesClientRawPublicKeys::new(identity.key_pair.clone());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(own_key));
    config.resumption = Resumption::disabled();
    // Rustls wants the server's name, and sends none that is an address.
    let name = ServerName::from(Ipv4Addr::UNSPECIFIED);
    let mut stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
    stream.get_mut().1.set_buffer_limit(None);
    with_remote_key(stream.into())
}

pub(super) async fn accept<S: Socket>(
    socket: S,
    identity: &Identity,
) -> io::Result<(PublicKey, TlsStream<S>)> {
    let (provider, verifier) = cryptography();
    let own_key = AlwaysResolvesServerRawPublicKeys::new(identity.key_pair.clone());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(own_key));
    config.send_tls13_tickets = 0;
    let mut stream = TlsAcceptor::from(Arc::new(config)).accept(socket).await?;
    stream.get_mut().1.set_buffer_limit(None);
    with_remote_key(stream.into())
}

#[allow(
    deprecated,
    reason = "`ring` has no post-quantum key exchange, but builds with no more than a C compiler"
)]
fn cryptography() -> (Arc<CryptoProvider>, Arc<KeyHolder>) {
    // This is the fastest cipher on processors with instructions for AES, and every TLS has it.
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let provider = CryptoProvider { cipher_suites, ..ring::default_provider() };
    let verifier = KeyHolder(provider.signature_verification_algorithms);
    (provider.into(), verifier.into())
}

fn with_remote_key<S>(stream: TlsStream<S>) -> io::Result<(PublicKey, TlsStream<S>)> {
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let key = shown.and_then(|der| PublicKey::from_der(der));
    Ok((key.ok_or_else(|| io::Error::other("it has shown no Ed25519 key"))?, stream))
}

/// Checks only that the other end holds the key that it shows.
#[derive(Debug)]
struct KeyHolder(WebPkiSupportedAlgorithms);

type Verified = Result<HandshakeSignatureValid, Error>;

impl KeyHolder {
    fn verify(&self, message: &[u8], key: &[u8], signature: &DigitallySignedStruct) -> Verified {
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.0)
    }
}

impl ServerCertVerifier for KeyHolder {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verified {
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified {
        self.verify(message, key, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

impl ClientCertVerifier for KeyHolder {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verified {
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified {
        self.verify(message, key, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join;
    use tokio_rustls::rustls::sign::CertifiedKey;

    use super::*;

    /// The key that the dialer has learnt, and the one that the listener has.
    async fn keys(dialer: &Identity, listener: &Identity) -> [Option<PublicKey>; 2] {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (dialed, accepted) = join(connect(near, dialer), accept(far, listener)).await;
        [dialed, accepted].map(|secured| secured.ok().map(|(key, _)| key))
    }

    #[tokio::test]
    async fn an_end_is_known_by_a_key_only_if_it_holds_that() {
        let [a, b, c] = [1, 2, 3].map(|seed| Identity::from_seed([seed; 32]));
        assert_eq!(keys(&a, &b).await, [Some(b.public_key), Some(a.public_key)]);

        let key_pair = CertifiedKey::new(a.key_pair.cert.clone(), c.key_pair.key.clone());
        let impostor = Identity { key_pair: key_pair.into(), ..a };
        assert_eq!(keys(&impostor, &b).await[1], None);
        assert_eq!(keys(&b, &impostor).await[0], None);
    }
}
