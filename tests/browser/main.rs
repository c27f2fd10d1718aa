//! The dashboard in headless Chromium. It needs `chromedriver` on the path.

#[path = "../processes/cluster.rs"]
#[expect(dead_code, reason = "the tests with processes use the rest")]
mod cluster;
#[path = "../support.rs"]
#[expect(dead_code, reason = "the tests with processes use the rest")]
mod support;
mod webdriver;

use cluster::{Cluster, Daemon};
use rustix::process::Signal;
use serde_json::json;
use support::{binary, column, eventually, items, run};
use tempfile::TempDir;
use webdriver::{Browser, CONTROL, ENTER, RIGHT};

/// Short enough for an error to quote it whole.
const MARKUP: &str = "<img class=planted src=x onerror=f()>&amp;";

fn dashboard(node: &Daemon) -> Browser {
    let browser = Browser::start();
    browser.open(&node.http);
    browser
}

impl Browser {
    fn find(&self, key: &str) {
        self.fill("#key", &format!("{key}{ENTER}"));
        self.until_count("#value", 1);
    }

    /// Returns the outcome in words.
    fn query(&self, sql: &str) -> String {
        self.fill("#sql", &format!("{sql}{CONTROL}{ENTER}"));
        self.until_count("#stop:disabled", 1);
        self.texts("#outcome").concat()
    }

    fn shows_markup_as_text(&self, selector: &str) -> bool {
        self.texts(selector).concat().contains(MARKUP) && self.count(".planted") == 0
    }

    /// Keeps the path and the signal of each later request in `window.requests`.
    fn record_requests(&self) {
        let script = "const original = fetch;
            window.requests = [];
            window.fetch = (path, options) => {
                requests.push({path, signal: options.signal});
                return original(path, options);
            }";
        self.run(script, &[]);
    }

    fn until_refreshed(&self) {
        self.record_requests();
        // The second request begins after the first answer is drawn.
        eventually("the ring is refreshed", || {
            (self.run("return requests.length >= 2", &[]) == true).then_some(())
        });
    }
}

#[test]
fn the_ring_shows_nodes_shards_and_failures() {
    let mut cluster = Cluster::start(3, &["--zone=north"]);
    let browser = dashboard(&cluster.nodes[0]);
    browser.until_text("#health", "Healthy");
    let status = cluster.nodes[0].json(&["status"]).remove(0);
    let nodes = status["nodes"].as_array().unwrap();
    assert_eq!(browser.texts("#nodes .address"), column(nodes, "address"));
    assert_eq!(browser.count("#ring .node"), 3);
    assert_eq!(browser.count("#ring .shard"), status["shards"]);
    browser.until_text("#zones", "north 3/3");
    for id in column(nodes, "id") {
        let script = "const leader = document.querySelector(arguments[0]);
            const {x, y} = leader.getPointAtLength(0);
            return (Math.atan2(x, -y) / (2 * Math.PI) + 1) % 1";
        let drawn = browser.run(script, &[&format!("[data-select='{id}'] .leader")]);
        let position = f64::from(u32::from_str_radix(&id[..8], 16).unwrap()) / 2_f64.powi(32);
        assert!((drawn.as_f64().unwrap() - position).abs() < 1e-4, "{id} is at {drawn}");
    }

    browser.run("document.getElementById('ring').focus()", &[]);
    browser.press(RIGHT);
    browser.until_text("#caption", "Shard 00/");

    let victim = cluster.nodes[2].address.clone();
    let id = &nodes.iter().find(|node| node["address"] == victim).unwrap()["id"];
    browser.click(&format!("#nodes [data-select={id}]"));
    cluster.nodes[2].kill();
    browser.until_text("#health", "Degraded");
    browser.until_text("#ring .node.down", &victim);
    browser.until_text("#legend", "degraded");
    assert!(browser.count("#ring .state") > 0 && browser.count("#notices li") > 0);
    assert_eq!(browser.texts("#nodes :focus[aria-pressed=true] .address"), [victim]);
    browser.assert_quiet_console(&[]);

    cluster.nodes[1].kill();
    browser.until_text("#health", "Shards unavailable");
    cluster.nodes[0].kill();
    browser.until_text("#stale", "does not answer");
    assert_eq!(browser.texts("#health"), ["Out of date"]);
    assert!(browser.count("#ring .shard") > 0);
    browser.assert_quiet_console(&["net::ERR_"]);
}

#[test]
fn the_page_is_out_of_date_while_its_node_is_frozen() {
    let cluster = Cluster::start(1, &[]);
    let browser = dashboard(&cluster.nodes[0]);
    browser.until_text("#health", "Healthy");
    cluster.nodes[0].signal(Signal::STOP);
    browser.until_text("#health", "Out of date");
    cluster.nodes[0].signal(Signal::CONT);
    browser.until_text("#health", "Healthy");
    assert_eq!(browser.count("#stale"), 0);
    browser.assert_quiet_console(&[]);
}

#[test]
fn a_hidden_tab_stops_refreshing() {
    let cluster = Cluster::start(1, &[]);
    let browser = dashboard(&cluster.nodes[0]);
    browser.until_refreshed();
    // The wait for the next refresh ends with the last request's signal.
    let script = "return [true, false].map((value) => {
            const before = requests.length;
            Object.defineProperty(document, 'hidden', {value, configurable: true});
            document.dispatchEvent(new Event('visibilitychange'));
            return [requests.length - before, requests.at(-1).signal.aborted];
        })";
    assert_eq!(browser.run(script, &[]), json!([[0, true], [1, false]]));
    browser.assert_quiet_console(&[]);
}

#[test]
fn a_key_has_the_route_and_versions_that_locate_gives() {
    let cluster = Cluster::start(4, &[]);
    let node = &cluster.nodes[0];
    let browser = dashboard(node);
    let (key, location) = eventually("a key lives at another node", || {
        let key = format!("a/ž &+#?%{}", rand::random::<u32>());
        node.kruh(&["put", &key, "ahoj", "--ttl", "1h"]).expect(0);
        let location = node.json(&["locate", &key]).remove(0);
        let versions = column(location["replicas"].as_array().unwrap(), "version");
        let is_everywhere = versions.iter().all(|version| version != "null");
        (is_everywhere && location["hops"] != json!([])).then_some((key, location))
    });
    browser.find(&key);
    let stops = browser.texts("[aria-label=Route] .address");
    assert_eq!(stops[0], node.address);
    assert_eq!(json!(stops[1..]), location["hops"]);
    assert_eq!(browser.count("#ring .hop"), stops.len() - 1);
    let replicas = location["replicas"].as_array().unwrap();
    assert_eq!(browser.texts("[aria-label=Replicas] .address"), column(replicas, "node"));
    assert_eq!(browser.texts("[aria-label=Replicas] td:nth-child(2)"), column(replicas, "version"));
    assert_eq!(browser.count("#ring .halo"), replicas.len());
    assert_eq!(browser.texts("#value pre"), ["ahoj"]);
    browser.until_text("#value", "expires");

    browser.run("getSelection().selectAllChildren(document.querySelector('#value pre'))", &[]);
    browser.until_refreshed();
    assert_eq!(browser.run("return getSelection().toString()", &[]), "ahoj");

    node.kruh_with_input(&["put", "binary"], [0xff, 0, 0x1b]).expect(0);
    browser.find("binary");
    assert_eq!(browser.texts("#value pre"), ["ff 00 1b"]);
    node.kruh_with_input(&["put", "large"], "x".repeat(4 << 20)).expect(0);
    browser.find("large");
    assert!(browser.texts("#value pre")[0].ends_with("x… and 4,184,304 more"));
    browser.assert_quiet_console(&[]);

    browser.find("absent");
    assert_eq!(browser.texts("#value"), ["This key has no value."]);
    browser.assert_quiet_console(&["404"]);
}

#[test]
fn a_query_shows_its_rows_and_plan() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.import(&items(600));
    let browser = dashboard(node);

    let sql = "SELECT id, score FROM default ORDER BY score DESC LIMIT 3";
    assert!(browser.query(sql).starts_with("3 rows in "));
    let ran = node.kruh(&["query", sql, "--explain", "-o", "json"]);
    let explain: serde_json::Value = serde_json::from_str(&ran.stderr).unwrap();
    let rows = ran.json();
    assert_eq!(browser.texts("#rows td:first-child"), column(&rows, "id"));
    assert_eq!(browser.texts("#rows td:last-child"), column(&rows, "score"));
    assert_eq!(json!(browser.texts("#plan li")), explain["steps"]);

    browser.query(
        r#"SELECT 9007199254740993 AS error, 'a\":1,}\' AS "2", NULL AS "1" FROM default LIMIT 1"#,
    );
    assert_eq!(browser.texts("#rows th"), ["error", "2", "1"]);
    assert_eq!(browser.texts("#rows td"), ["9007199254740993", r#"a\":1,}\"#, "null"]);
    let nested = r#"SELECT json('{"message":["},"]}') AS error, 1 AS n"#;
    assert!(browser.query(nested).starts_with("1 row in "));
    assert_eq!(browser.texts("#rows td"), [r#"{"message":["},"]}"#, "1"]);
    browser.query(r#"SELECT '{' AS "explain" FROM default LIMIT 2"#);
    assert_eq!(browser.texts("#rows td"), ["{", "{"]);

    assert!(browser.query("SELECT id FROM default LIMIT 500").starts_with("500 rows in "));
    browser.record_requests();
    assert!(browser.query("SELECT id FROM default").contains("the first 500 rows"));
    assert_eq!((browser.count("#rows td"), browser.count("#plan")), (500, 0));
    let has_hung_up = "return requests.find((it) => it.path.includes('query')).signal.aborted";
    assert_eq!(browser.run(has_hung_up, &[]), true);

    browser.click("#tables");
    browser.until_text("#outcome", "1 table");
    assert_eq!(browser.texts("#rows td")[..2], ["default", "600"]);

    // No statement fails at a chosen row, so these answers are made up.
    let answer_with = "const [original, body] = [fetch, arguments[0]];
        window.fetch = async (path, options) =>
            path.includes('query') ? new Response(body) : original(path, options)";
    for (ending, outcome) in [
        ("{\"error\":{\"code\":\"unavailable\",\"message\":\"no shard\"}}\n", "no shard"),
        ("{\"n\":", "the answer broke off"),
    ] {
        browser.run(answer_with, &[&format!("{{\"n\":1}}\n{ending}")]);
        assert_eq!(browser.query("SELECT n"), outcome);
        assert_eq!(browser.texts("#rows td"), ["1"]);
    }
    browser.assert_quiet_console(&[]);
}

#[test]
fn markup_stays_text() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", MARKUP, MARKUP]).expect(0);
    let browser = dashboard(node);

    browser.find(MARKUP);
    assert!(browser.shows_markup_as_text("#value pre"));
    browser.query(&format!(
        "SELECT _key, _value AS \"{MARKUP}\" FROM default WHERE _value = '{MARKUP}'"
    ));
    for selector in ["#rows th", "#rows td:first-child", "#rows td:last-child"] {
        assert!(browser.shows_markup_as_text(selector), "{selector}");
    }
    browser.query(&format!("SELECT _key FROM \"{MARKUP}\""));
    assert!(browser.shows_markup_as_text("#outcome .bad"));
    browser.assert_quiet_console(&["400"]);

    // Had the script used markup, the page's policy would have stopped it, and the console told.
    let parse_value = "const value = document.querySelector('#value pre');
        try { value.innerHTML = value.textContent } catch (error) { return error.name }";
    assert_eq!(browser.run(parse_value, &[]), "TypeError");
    assert!(browser.console().concat().contains("TrustedHTML"));

    // Without the policy the script is still safe, and this test can tell when it is not.
    browser.post(
        "/goog/cdp/execute",
        json!({"cmd": "Page.setBypassCSP", "params": {"enabled": true}}),
    );
    browser.open(&node.http);
    browser.find(MARKUP);
    assert!(browser.shows_markup_as_text("#value pre"));
    let parse_strings = "const append = Element.prototype.append;
        Element.prototype.append = function (child) {
            if (child instanceof Text) this.insertAdjacentHTML('beforeend', child.data);
            else append.call(this, child);
        }";
    browser.run(parse_strings, &[]);
    browser.find(MARKUP);
    assert!(!browser.shows_markup_as_text("#value pre") && browser.count(".planted") > 0);
}

#[test]
fn a_cluster_with_a_secret_asks_for_a_token() {
    let folder = TempDir::new().unwrap();
    let secret = folder.path().join("secret");
    run(binary("kruh").args(["secret", "create"]).arg(&secret), b"").expect(0);
    let cluster = Cluster::start(1, &[&format!("--secret-file={}", secret.display())]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "greeting", "ahoj"]).expect(0);
    let token = node.kruh(&["token", "create", "--role", "read"]).text().trim().to_owned();
    let browser = dashboard(node);
    let sign_in = |token: &str| browser.fill("#token", &format!("{token}{ENTER}"));
    let assert_signed_out = || {
        browser.until_count("#sign-in", 1);
        assert_eq!(browser.run("return sessionStorage.length + localStorage.length", &[]), 0);
        let text = browser.run("return document.querySelector('main').textContent", &[]);
        assert!(["ahoj", &node.address].iter().all(|it| !text.as_str().unwrap().contains(it)));
    };

    assert_signed_out();
    assert_eq!(browser.count("#refusal .bad"), 0);
    sign_in("wrong");
    browser.until_text("#refusal", "token");
    assert_signed_out();

    sign_in(&token);
    browser.until_text("#health", "Healthy");
    assert_eq!(browser.run("return location.href", &[]), format!("http://{}/", node.http));
    browser.open(&node.http);
    browser.find("greeting");
    browser.query("SELECT _value FROM default");
    assert_eq!(browser.texts("#value pre, #rows td"), ["ahoj", "ahoj"]);
    browser.click("#sign-out");
    assert_signed_out();

    sign_in(&token);
    browser.find("greeting");
    let id = column(&node.json(&["token", "list"]), "id").remove(0);
    node.kruh(&["token", "revoke", &id]).expect(0);
    browser.until_text("#refusal", "revoked");
    assert_signed_out();
    browser.assert_quiet_console(&["401"]);
}
