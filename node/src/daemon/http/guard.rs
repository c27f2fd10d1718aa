//! Decides who may use the HTTP API.
//!
//! Without a secret anyone who can connect may, and that includes every page in a local browser.
//! The checks of `Origin` and `Host` keep those out, also when they rebind a name to this address.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS},
        uri::Authority,
    },
    middleware::Next,
    response::Response,
};
use kruh_proto::Address;

use super::{PROBES, Problem};

pub struct Guard {
    has_secret: bool,
    names: Vec<String>,
}

impl Guard {
    pub fn new(has_secret: bool, advertised: &Address, more_names: &[String]) -> Self {
        let given = more_names.iter().map(|name| {
            name.parse::<Address>().map_or(name.clone(), |with_port| with_port.host().to_owned())
        });
        Self {
            has_secret,
            names: ["localhost", advertised.host()]
                .map(str::to_owned)
                .into_iter()
                .chain(given)
                .collect(),
        }
    }

    fn check_browser(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let forbidden = |cause| Err(Problem::new(StatusCode::FORBIDDEN, cause));
        let authority =
            headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let is_known = |authority: &Authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.parse::<IpAddr>().is_ok()
                || self.names.iter().any(|name| name.eq_ignore_ascii_case(host))
        };
        let Some(authority) = authority.filter(is_known) else {
            return forbidden("the Host is not a name of this node; --http-host adds one");
        };
        let is_same = |origin: &HeaderValue| {
            let host = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            host.is_some_and(|(_, host)| authority == host)
        };
        if headers.get_all(ORIGIN).iter().all(is_same) {
            Ok(())
        } else {
            forbidden("the Origin differs from the Host")
        }
    }
}

pub async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if !guard.has_secret {
        guard.check_browser(request.headers())?;
    } else if !PROBES.contains(&request.uri().path()) {
        let cause = "this cluster has a secret, so HTTP answers only the probes; use the CLI or the client crate";
        return Err(Problem::new(StatusCode::UNAUTHORIZED, cause));
    }
    let mut response = next.run(request).await;
    // A stored value must never be taken for a page or a script.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}
