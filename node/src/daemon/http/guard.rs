//! Decides who may use the HTTP API.
//!
//! With a secret, the holders of tokens may. The secret itself is not taken, so that it is never
//! sent anywhere.
//!
//! Without a secret anyone who can connect may, and that includes every page in a local browser.
//! The checks of `Origin` and `Host` keep those out, also when they rebind a name to this address.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, CACHE_CONTROL, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use kruh_proto::{Address, Error, ErrorKind, link::Secret};

use super::{Problem, Visitor, dashboard, parameters::DEFAULT_TIMEOUT, probes::PROBES};
use crate::shared::Shared;

pub struct Guard {
    shared: Arc<Shared>,
    /// The hosts that a request's `Host` may name, besides any IP address.
    names: Vec<String>,
    /// The names from `--http-host`. Pages from there may call, since a proxy changes the `Host`.
    origins: Vec<Name>,
}

struct Name {
    host: String,
    /// `None` stands for every port.
    port: Option<u16>,
}

impl Name {
    fn parse(text: &str) -> Self {
        match text.parse::<Authority>() {
            Ok(name) => Self { host: host_of(&name).to_owned(), port: name.port_u16() },
            // An IPv6 address without brackets.
            Err(_) => Self { host: text.to_owned(), port: None },
        }
    }
}

fn host_of(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

impl Guard {
    pub fn new(shared: Arc<Shared>, advertised: &Address, more_names: &[String]) -> Self {
        let origins: Vec<_> = more_names.iter().map(|name| Name::parse(name)).collect();
        let mut names = vec!["localhost".to_owned(), advertised.host().to_owned()];
        names.extend(origins.iter().map(|name| name.host.clone()));
        Self { shared, names, origins }
    }

    async fn check_token(&self, secret: &Secret, headers: &HeaderMap) -> Result<Visitor, Error> {
        let stranger = Visitor::new(self.shared.clone());
        let Some(text) = bearer_token(headers) else {
            return Err(stranger.refuse(
                "this needs `Authorization: Bearer TOKEN`; `kruh token create` makes a token",
            ));
        };
        stranger.with_token(secret, text, DEFAULT_TIMEOUT).await
    }

    fn check_browser(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let forbidden = |cause| Err(Problem::new(StatusCode::FORBIDDEN, cause));
        let authority =
            headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let is_known = |authority: &Authority| {
            let host = host_of(authority);
            host.parse::<IpAddr>().is_ok()
                || self.names.iter().any(|name| name.eq_ignore_ascii_case(host))
        };
        let Some(authority) = authority.filter(is_known) else {
            return forbidden("the Host is not a name of this node; --http-host adds one");
        };
        let is_allowed = |origin: &HeaderValue| {
            let host = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            host.is_some_and(|(scheme, host)| authority == host || self.is_named(scheme, host))
        };
        if headers.get_all(ORIGIN).iter().all(is_allowed) {
            Ok(())
        } else {
            forbidden("the Origin differs from the Host; --http-host names one that may")
        }
    }

    /// Whether `--http-host` names this origin.
    fn is_named(&self, scheme: &str, authority: &str) -> bool {
        let usual_port = match scheme {
            "http" => 80,
            "https" => 443,
            _ => return false,
        };
        let Ok(authority) = authority.parse::<Authority>() else { return false };
        let port = authority.port_u16().unwrap_or(usual_port);
        self.origins.iter().any(|name| {
            name.host.eq_ignore_ascii_case(host_of(&authority))
                && name.port.is_none_or(|named| named == port)
        })
    }
}

pub async fn check(
    State(guard): State<Arc<Guard>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let mut visitor = Visitor::new(guard.shared.clone());
    match &guard.shared.secret {
        None => guard.check_browser(request.headers())?,
        // Probes get no visitor, so their handlers can ask the node nothing.
        Some(_) if PROBES.contains(&request.uri().path()) => return Ok(next.run(request).await),
        Some(secret) => match guard.check_token(secret, request.headers()).await {
            Ok(admitted) => visitor = admitted,
            Err(error) if error.kind() == ErrorKind::Denied => {
                let refusal = Problem::new(StatusCode::UNAUTHORIZED, error).into_response();
                return Ok(dashboard::as_login(&request, refusal));
            }
            Err(error) => return Err(error.into()),
        },
    }
    request.extensions_mut().insert(visitor);
    let mut response = next.run(request).await;
    // A stored value must never be taken for a page or a script.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    // A cache must not even revalidate, since versions start again in a cluster that was restored.
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}
