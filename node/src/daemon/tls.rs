//! The certificate that HTTP and the Redis door serve.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// `None` if the handshake fails, or takes too long.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &TlsAcceptor,
    socket: S,
) -> Option<TlsStream<S>> {
    let accepted = timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await.ok()?;
    accepted.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()
}

#[allow(deprecated, reason = "`ring` has no post-quantum key exchange, and is what the links use")]
pub fn load(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .with_context(|| format!("--tls-cert {}", chain.display()))?;
    ensure!(!certificates.is_empty(), "--tls-cert {}: no certificate in PEM", chain.display());
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| {
        format!("--tls-key {}: cannot read an unencrypted private key in PEM", key.display())
    })?;
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, key);
    Ok(Arc::new(config.context("--tls-key cannot be used with --tls-cert")?).into())
}
