//! The dashboard: one page that holds its own style and script, and no data.
//!
//! In this folder, `deno fmt`, `deno lint` and `deno check` look after the script.

use std::sync::LazyLock;

use axum::{
    extract::Request,
    http::header::{ACCEPT, CONTENT_SECURITY_POLICY, WWW_AUTHENTICATE},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("style.css");
/// Each module comes after those that it imports.
const MODULES: [&str; 8] = [
    include_str!("dom.js"),
    include_str!("api.js"),
    include_str!("view.js"),
    include_str!("ring.js"),
    include_str!("status.js"),
    include_str!("lookup.js"),
    include_str!("query.js"),
    include_str!("main.js"),
];

/// The modules as one, since a browser would send no token when it fetched them. So an import must
/// fit on one line and rename nothing, and no two modules may define the same name.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let lines = MODULES.iter().flat_map(|module| module.lines());
    lines.filter(|line| !line.starts_with("import ")).collect::<Vec<_>>().join("\n")
});

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html")
        .replace("<!-- style -->", &format!("<style>{STYLE}</style>"))
        .replace("<!-- script -->", &format!("<script type=\"module\">{}</script>", *SCRIPT))
});

/// The browser runs only this script, lets it reach only this node, and refuses it any markup.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text));
    let style = hash(STYLE);
    let script = hash(&SCRIPT);
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
});

/// The dashboard
#[utoipa::path(get, path = "/", operation_id = "dashboard", tag = "node",
    responses((status = 200, description = "A page for a browser", content_type = "text/html", body = String)))]
pub async fn get() -> Response {
    page()
}

/// A browser cannot send a token when it opens a page. So it gets the page with the refusal, and
/// the page asks for one.
pub fn as_login(request: &Request, refusal: Response) -> Response {
    let accepted = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
    if request.uri().path() != "/" || !accepted.is_some_and(|types| types.contains("text/html")) {
        return refusal;
    }
    (refusal.status(), [(WWW_AUTHENTICATE, "Bearer")], page()).into_response()
}

fn page() -> Response {
    let headers = [(CONTENT_SECURITY_POLICY, POLICY.as_str())];
    (headers, Html(PAGE.as_str())).into_response()
}
