//! The certificate that HTTP and the Redis door serve.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    signal::unix::Signal,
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

pub struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    acceptor: Mutex<TlsAcceptor>,
}

impl Certificate {
    pub fn load(chain: PathBuf, key: PathBuf) -> Result<Self> {
        Ok(Self { acceptor: read(&chain, &key)?.into(), chain, key })
    }

    /// Reads the files again at each signal. Open connections go on as they are.
    pub async fn keep_renewing(self: Arc<Self>, mut signal: Signal) {
        while signal.recv().await.is_some() {
            match read(&self.chain, &self.key) {
                Ok(acceptor) => {
                    *self.acceptor.lock() = acceptor;
                    tracing::info!("loaded the certificate in {}", self.chain.display());
                }
                Err(error) => tracing::error!("the earlier certificate stays in use: {error:#}"),
            }
        }
    }

    /// `None` if the handshake fails, or takes too long.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
    ) -> Option<TlsStream<S>> {
        let handshake = self.acceptor.lock().accept(socket);
        let accepted = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?;
        accepted.inspect_err(|error| tracing::debug!("a TLS handshake failed: {error}")).ok()
    }
}

#[allow(deprecated, reason = "`ring` has no post-quantum key exchange, and is what the links use")]
fn read(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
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
