//! HTTPS.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

#[allow(
    deprecated,
    reason = "`ring` has no post-quantum key exchange, but the links need it anyway"
)]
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
