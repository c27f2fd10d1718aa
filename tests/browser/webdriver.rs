//! Headless Chromium, driven by WebDriver.

use std::{
    fs::{self, File},
    process::{Child, Command},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::Agent;

use crate::support::{TIMEOUT, eventually};

/// WebDriver's codes for keys.
pub const ENTER: &str = "\u{e007}";
pub const CONTROL: &str = "\u{e009}";
pub const RIGHT: &str = "\u{e014}";

pub struct Browser {
    driver: Child,
    agent: Agent,
    /// The driver's URL, and the session's once there is one.
    url: String,
    folder: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let log = File::create(folder.path().join("driver.log")).unwrap();
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .env("TMPDIR", folder.path())
            .stdout(log)
            .spawn()
            .expect("these tests need Chromium and chromedriver");
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(TIMEOUT)).build().into();
        let mut browser = Self { driver, agent, url: String::new(), folder };
        browser.url = eventually("chromedriver listens", || {
            let log = fs::read_to_string(browser.folder.path().join("driver.log")).ok()?;
            let (port, _) = log.split_once("successfully on port ")?.1.split_once('.')?;
            Some(format!("http://127.0.0.1:{port}/session"))
        });
        let flags = [
            "--headless",
            // The sandbox does not run as root, which tests in a container are.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--disable-gpu",
            "--window-size=1400,1200",
        ];
        let wanted = json!({
            "goog:chromeOptions": {"args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        });
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        let mut response =
            self.agent.post(format!("{}{path}", self.url)).send(body.to_string()).unwrap();
        let text = response.body_mut().read_to_string().unwrap();
        assert!(response.status().is_success(), "{path} {body}: {text:.500}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    pub fn open(&self, host: &str) {
        self.post("/url", json!({"url": format!("http://{host}/")}));
    }

    /// Runs the body of a function in the page.
    #[track_caller]
    pub fn run(&self, script: &str, arguments: &[&str]) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": arguments}))
    }

    /// The text of each element that matches and is visible.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])]
            .filter((it) => it.checkVisibility()).map((it) => it.textContent)";
        serde_json::from_value(self.run(script, &[selector])).unwrap()
    }

    pub fn count(&self, selector: &str) -> usize {
        self.texts(selector).len()
    }

    #[track_caller]
    pub fn until_count(&self, selector: &str, count: usize) {
        eventually(&format!("{count} of {selector}"), || {
            (self.count(selector) == count).then_some(())
        });
    }

    #[track_caller]
    pub fn until_text(&self, selector: &str, wanted: &str) {
        eventually(&format!("{selector} says {wanted:?}"), || {
            self.texts(selector).iter().any(|text| text.contains(wanted)).then_some(())
        });
    }

    /// Waits until it is visible, and gives its path.
    #[track_caller]
    fn element(&self, selector: &str) -> String {
        self.until_text(selector, "");
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("/element/{}", id.as_str().unwrap())
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector)), json!({}));
    }

    /// Replaces a field's text by typing.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let element = self.element(selector);
        self.post(&format!("{element}/clear"), json!({}));
        self.post(&format!("{element}/value"), json!({"text": text}));
    }

    /// Presses a key wherever the focus is.
    pub fn press(&self, key: &str) {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        );
    }

    /// What the console has got since the last call, breaches of the page's policy included.
    pub fn console(&self) -> Vec<String> {
        let entries = self.post("/se/log", json!({"type": "browser"}));
        crate::support::column(entries.as_array().unwrap(), "message")
    }

    /// Chromium logs every failed request, so a test names the failures that it has caused.
    #[track_caller]
    pub fn assert_quiet_console(&self, failures: &[&str]) {
        let mut messages = self.console();
        messages.retain(|message| {
            let failure = message.split_once("Failed to load resource");
            !failure.is_some_and(|(_, cause)| failures.iter().any(|it| cause.contains(it)))
        });
        assert!(messages.is_empty(), "{messages:#?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = json!({"script": "return document.body.innerText", "args": []});
            for (path, body) in [("execute/sync", script), ("se/log", json!({"type": "browser"}))] {
                let sent = self.agent.post(format!("{}/{path}", self.url)).send(body.to_string());
                let text = sent.and_then(|mut response| response.body_mut().read_to_string());
                eprintln!("--- {path}\n{:.3000}", text.unwrap_or_default());
            }
        }
        // Ending the session ends Chromium, which would outlive its driver.
        drop(self.agent.delete(&self.url).call());
        drop(self.driver.kill());
        drop(self.driver.wait());
    }
}
