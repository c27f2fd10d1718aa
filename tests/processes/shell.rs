//! `kruh shell`, at a terminal and in a script.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    process::Child,
    sync::mpsc::{Receiver, channel},
};

use rustix::{
    process::{Pid, Signal, kill_process},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
};

use crate::{
    cluster::{Cluster, Daemon},
    support::TIMEOUT,
};

const PROMPT: &str = "kruh> ";
const ARROW_UP: &str = "\x1b[A";

/// A shell that runs in a pseudo-terminal.
struct Terminal {
    shell: Child,
    keyboard: File,
    screen: Receiver<u8>,
}

impl Terminal {
    fn open(node: &Daemon, home: &Path) -> Self {
        let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let path = ptsname(&keyboard, []).unwrap().into_string().unwrap();
        let end = || File::options().read(true).write(true).open(&path).unwrap();
        let mut command = node.cli(&["shell"]);
        let shell = command
            .env("HOME", home)
            .env("TERM", "xterm")
            .stdin(end())
            .stdout(end())
            .stderr(end())
            .spawn()
            .unwrap();
        let keyboard = File::from(keyboard);
        let (shown, screen) = channel();
        let display = std::io::BufReader::new(keyboard.try_clone().unwrap());
        std::thread::spawn(move || {
            display.bytes().map_while(Result::ok).try_for_each(|byte| shown.send(byte))
        });
        let mut terminal = Self { shell, keyboard, screen };
        terminal.type_until("", PROMPT);
        terminal
    }

    /// What is shown from now until `wanted`.
    fn type_until(&mut self, keys: &str, wanted: &str) -> String {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        let mut shown = Vec::new();
        while !shown.ends_with(wanted.as_bytes()) {
            let byte = self.screen.recv_timeout(TIMEOUT);
            shown.push(byte.unwrap_or_else(|_| {
                panic!("no {wanted:?} in {:?}", String::from_utf8_lossy(&shown))
            }));
        }
        String::from_utf8(shown).unwrap()
    }

    /// Types a statement, and returns what is shown until the prompt that follows `last`.
    fn run(&mut self, keys: &str, last: &str) -> String {
        self.type_until(keys, last) + &self.type_until("", PROMPT)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.shell.kill().and_then(|()| self.shell.wait());
    }
}

#[test]
fn a_terminal_has_completion_history_several_lines_and_cancelling() {
    let cluster = Cluster::start(1, &[]);
    let (node, home) = (&cluster.nodes[0], tempfile::tempdir().unwrap());
    let rows = (0..300).map(|n| format!("{{\"Mass (g)\": {n}}}\n")).collect::<String>();
    node.kruh_with_input(&["import", "-", "-t", "penguins"], rows).expect(0);

    let mut terminal = Terminal::open(node, home.path());
    assert!(terminal.run("SELECT sum(ma\t)\rFROM pen\t;\r", "1 row in ").contains("44850"));
    terminal.run("SELECT 1 FROM pengiuns;\r", "did you mean `penguins`?");
    terminal.run("SELECT half\x03", "\n");
    // The first statement's answer shows that the second has been read.
    terminal.type_until(
        "SELECT 1; SELECT count(*) FROM penguins a, penguins b, penguins c, penguins d;\r",
        "1 row in ",
    );
    kill_process(Pid::from_child(&terminal.shell), Signal::INT).unwrap();
    terminal.run("", "cancelled");
    terminal.keyboard.write_all(b"\x04").unwrap();
    assert!(terminal.shell.wait().unwrap().success());

    let mut later = Terminal::open(node, home.path());
    assert!(later.run(&format!("{}\r", ARROW_UP.repeat(3)), "1 row in ").contains("44850"));
}

#[test]
fn a_script_stops_at_its_first_error() {
    let cluster = Cluster::start(1, &[]);
    let node = &cluster.nodes[0];
    let script = "INSERT INTO t (_key, s) -- a; b\nVALUES (1, 'c;\nd');\nSELECT s FROM t";
    assert_eq!(
        node.kruh_with_input(&["shell", "-o", "csv"], script).text(),
        "rows\n1\ns\n\"c;\nd\"\n"
    );
    node.kruh_with_input(&["shell"], "INSERT INTO t (_key) VALUES (1); DELETE FROM t;")
        .refused(3, "exists");
    node.kruh_with_input(&["shell"], "DELETE FROM t WHERE s <> 'a;").refused(2, "within quotes");
    assert_eq!(node.json(&["tables"])[0]["rows"], 1);
}
