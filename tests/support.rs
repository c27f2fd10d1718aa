//! Builds the binaries and runs the CLI, for the tests that use real processes.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use serde_json::Value;

/// Only a test that has failed waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(90);

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Cargo, without the variables that it set for this test. Build scripts watch some of them, and
/// would run again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    let is_for_test =
        |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for name in
        std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_for_test)
    {
        cargo.env_remove(name);
    }
    cargo.current_dir(root());
    cargo
}

/// Builds the binaries in this test's profile, and returns their folder. Cargo builds none of other
/// packages for a test. With `--tests` the features are this test's, so nothing is compiled twice.
pub fn build(cargo: &mut Command) -> PathBuf {
    let is_release = std::env::current_exe().unwrap().ancestors().any(|at| at.ends_with("release"));
    cargo.args(["build", "--workspace", "--bin=kruh", "--bin=kruhd", "--tests"]);
    cargo.arg("--message-format=json");
    let messages = run(cargo.args(is_release.then_some("--release")), b"").json();
    let built = messages.iter().filter_map(|message| message["executable"].as_str());
    built.map(Path::new).find(|path| path.ends_with("kruhd")).unwrap().with_file_name("")
}

/// `KRUH_BIN` names binaries to use instead of building them.
pub fn binaries() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("KRUH_BIN").map_or_else(|| build(&mut cargo()), PathBuf::from)
    });
    &BUILT
}

/// One of Kruh's binaries, without any settings from the environment.
pub fn binary(name: &str) -> Command {
    let mut command = Command::new(binaries().join(name));
    command.env_clear();
    command
}

#[derive(Debug)]
pub struct Ran {
    command: String,
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn run(command: &mut Command, stdin: &[u8]) -> Ran {
    let spawned =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut input = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        // The command may refuse its input without reading it all.
        scope.spawn(move || drop(input.write_all(stdin)));
        child.wait_with_output().unwrap()
    });
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    Ran {
        command: format!("{command:?}"),
        code: output.status.code(),
        stdout: output.stdout,
        stderr,
    }
}

impl Ran {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{:.300}: {}", self.command, self.stderr);
        self
    }

    /// Asserts that the command failed with `code`, and said `cause`.
    #[track_caller]
    pub fn refused(self, code: i32, cause: &str) -> Self {
        assert!(
            self.stderr.contains(cause),
            "{:.300} does not say {cause:?}: {}",
            self.command,
            self.stderr
        );
        self.expect(code)
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.expect(0).stdout).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        json_lines(&self.expect(0).stdout)
    }
}

pub fn json_lines(text: &[u8]) -> Vec<Value> {
    std::str::from_utf8(text)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// One field of each object, as text.
pub fn column(objects: &[Value], field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    objects.iter().map(|object| text(&object[field])).collect()
}

/// JSON Lines of `count` rows, each with an `id` and a `score` of its own.
pub fn items(count: usize) -> String {
    (0..count)
        .map(|n| format!("{{\"id\":\"item{n:05}\",\"score\":{}}}\n", n * 37 % 10_007))
        .collect()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "not within {TIMEOUT:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
