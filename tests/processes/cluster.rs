//! Starts and ends daemons. Each takes a free port and says which in its log.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command},
    sync::Arc,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Ran, TIMEOUT, binary, eventually, run};

pub struct Daemon {
    pub address: String,
    pub http: String,
    pub data_dir: PathBuf,
    /// A restart keeps it unless a test says otherwise.
    pub listen: String,
    pub variables: Vec<(&'static str, &'static str)>,
    flags: Vec<String>,
    child: Option<Child>,
    _folder: Arc<TempDir>,
}

pub struct Cluster {
    pub nodes: Vec<Daemon>,
    pub folder: Arc<TempDir>,
    flags: Vec<String>,
}

/// An address of the loopback network that no other test uses, so that none takes the port of a
/// node while it is down. Only Linux has more than one.
fn own_loopback() -> String {
    let byte = || rand::random_range(1..255_u8);
    if cfg!(target_os = "linux") {
        format!("127.{}.{}.{}:0", byte(), byte(), byte())
    } else {
        "127.0.0.1:0".to_owned()
    }
}

impl Cluster {
    pub fn start(size: usize, flags: &[&str]) -> Self {
        let flags = flags.iter().map(ToString::to_string).collect();
        let mut cluster = Self { nodes: Vec::new(), folder: TempDir::new().unwrap().into(), flags };
        (0..size).for_each(|_| cluster.add());
        cluster.settle();
        cluster
    }

    /// A daemon with a directory of its own, not started yet.
    pub fn daemon(&self, name: &str, flags: &[&str]) -> Daemon {
        Daemon {
            address: String::new(),
            http: String::new(),
            data_dir: self.folder.path().join(name),
            listen: own_loopback(),
            variables: Vec::new(),
            flags: flags.iter().map(ToString::to_string).collect(),
            child: None,
            _folder: self.folder.clone(),
        }
    }

    pub fn add(&mut self) {
        let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        let mut node = self.daemon(&format!("node{}", self.nodes.len()), &flags);
        // The default follows the machine, and both kinds of runtime must be tested on any.
        node.variables.push(("KRUH_THREADS", ["3", "1"][self.nodes.len() % 2]));
        let join = self.running().next().map(|running| format!("--join={}", running.address));
        node.start(join.as_deref().as_slice());
        self.nodes.push(node);
    }

    /// Of a file in the cluster's temporary folder.
    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn running(&self) -> impl Iterator<Item = &Daemon> {
        self.nodes.iter().filter(|node| node.child.is_some())
    }

    pub fn settle(&self) {
        let count = self.running().count().to_string();
        self.running().for_each(|node| drop(node.kruh(&["wait", "--nodes", &count]).expect(0)));
    }
}

impl Daemon {
    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = binary("kruhd");
        command.arg("--data-dir").arg(&self.data_dir).args([
            "--listen",
            &self.listen,
            "--http",
            "127.0.0.1:0",
        ]);
        command.envs(self.variables.iter().copied()).args(&self.flags).args(flags);
        command
    }

    /// Returns when it listens.
    pub fn start(&mut self, flags: &[&str]) {
        let log = File::create(self.data_dir.with_extension("log")).unwrap();
        self.child = Some(self.command(flags).stderr(log).spawn().unwrap());
        self.find_addresses();
    }

    /// Takes the last ones that it has logged. A daemon that starts itself again has a new port for HTTP.
    pub fn find_addresses(&mut self) {
        (self.address, self.http) = eventually("the daemon listens", || {
            let has_ended = !self.is_running();
            let log = self.log();
            let addresses = log
                .rsplit_once("listening at ")
                .and_then(|(_, rest)| rest.split_once(['\n', '"'])?.0.split_once(", HTTP "));
            assert!(addresses.is_some() || !has_ended, "the daemon ended: {log}");
            addresses.map(|(address, http)| (address.to_owned(), http.to_owned()))
        });
        self.listen = self.address.clone();
    }

    /// Runs it where it is expected to refuse.
    pub fn refuses(&mut self, flags: &[&str], code: i32, cause: &str) {
        let log = File::create(self.data_dir.with_extension("log")).unwrap();
        self.child = Some(self.command(flags).stderr(log).spawn().unwrap());
        assert_eq!(self.exit_code(), Some(code), "{}", self.log());
        assert!(self.log().contains(cause), "it does not say {cause:?}: {}", self.log());
    }

    pub fn move_elsewhere(&mut self) {
        self.listen = own_loopback();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.data_dir.with_extension("log")).unwrap_or_default()
    }

    pub fn until_logged(&self, wanted: &str) {
        eventually(&format!("the log says {wanted:?}"), || {
            self.log().contains(wanted).then_some(())
        });
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        let status =
            eventually("the daemon exits", || self.child.as_mut().unwrap().try_wait().unwrap());
        self.child = None;
        status.code()
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_code(), Some(0));
    }

    pub fn kruh(&self, args: &[&str]) -> Ran {
        self.kruh_with_input(args, b"")
    }

    pub fn kruh_with_input(&self, args: &[&str], stdin: impl AsRef<[u8]>) -> Ran {
        run(&mut self.cli(args), stdin.as_ref())
    }

    /// The timeout is long unless `args` set one, so that a busy machine fails no test.
    pub fn cli(&self, args: &[&str]) -> Command {
        let mut command = binary("kruh");
        command.args(["--node", &self.address, "--timeout", &TIMEOUT.as_secs().to_string()]);
        command.args(self.flags.iter().filter(|flag| flag.starts_with("--secret-file=")));
        command.args(args);
        command
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Vec<Value> {
        self.kruh(&[args, &["-o", "json"]].concat()).json()
    }

    pub fn import(&self, rows: &str) {
        self.kruh_with_input(&["import", "-", "--key", "id"], rows).expect(0);
    }

    /// The values of the default table, as JSON Lines.
    pub fn export(&self) -> String {
        crate::support::column(&self.json(&["range"]), "value")
            .into_iter()
            .map(|value| value + "\n")
            .collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.address, self.log());
        }
    }
}
