//! The project's compose file and the last stage of its Dockerfile, with binaries built here.

use std::{fs, net::TcpListener, process::Command};

use crate::support::{Ran, TIMEOUT, binary, build, cargo, column, root, run};

/// Stands in for the build stage, which needs a base image.
const LOCAL_BUILD_STAGE: &str = "FROM scratch AS build\nCOPY out /out\n";
const STATIC_LINKING: &str = "-C target-feature=+crt-static";

pub fn docker(args: &[&str]) -> Ran {
    run(Command::new("docker").args(args), b"")
}

/// A compose project with a name, an image and ports of its own. Dropping it removes them all.
pub struct Project {
    pub name: String,
    /// Takes the place of the 74 in the published ports, 7400 to 7484.
    pub ports: u16,
    folder: tempfile::TempDir,
}

impl Project {
    pub fn new() -> Self {
        let is_free = |ports: u16| {
            (0..5)
                .chain(80..85)
                .all(|last| TcpListener::bind(("127.0.0.1", ports * 100 + last)).is_ok())
        };
        let (name, folder) =
            (format!("kruh-test-{}", std::process::id()), tempfile::tempdir().unwrap());
        let ports = (174..320).find(|&ports| is_free(ports)).unwrap();
        // The ports and the image must not clash with a cluster that is in use.
        let file = fs::read_to_string(root().join("docker-compose.yml")).unwrap();
        let file = file.replace("\"127.0.0.1:74", &format!("\"127.0.0.1:{ports}"));
        let file = file.replace("image: kruh", &format!("image: {name}"));
        let file = file.replace("  environment:", "  environment:\n    KRUH_REPLACE_AFTER: 3s");
        fs::write(folder.path().join("docker-compose.yml"), file).unwrap();
        Self { name, ports, folder }
    }

    pub fn build_image(&self) {
        let context = self.folder.path();
        fs::create_dir_all(context.join("out/data")).unwrap();
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let linking = [("CARGO_BUILD_TARGET", &*target), ("RUSTFLAGS", STATIC_LINKING)];
        let built = build(cargo().envs(linking));
        for name in ["kruhd", "kruh"] {
            fs::copy(built.join(name), context.join("out").join(name)).unwrap();
        }
        let dockerfile = fs::read_to_string(root().join("Dockerfile")).unwrap();
        let last_stage = &dockerfile[dockerfile.rfind("\nFROM ").unwrap()..];
        fs::write(context.join("Dockerfile"), LOCAL_BUILD_STAGE.to_owned() + last_stage).unwrap();
        docker(&["build", "--tag", &self.name, context.to_str().unwrap()]).expect(0);
    }

    pub fn compose(&self, args: &[&str]) -> Ran {
        let has_plugin = docker(&["compose", "version"]).code == Some(0);
        let mut compose = Command::new(if has_plugin { "docker" } else { "docker-compose" });
        compose
            .args(has_plugin.then_some("compose"))
            .current_dir(&self.folder)
            .args(["--project-name", &self.name]);
        run(compose.args(args), b"")
    }

    pub fn container(&self, node: usize) -> String {
        self.compose(&["ps", "-q", &format!("node{node}")]).text().trim().to_owned()
    }

    pub fn inspect(&self, node: usize, template: &str) -> String {
        docker(&["inspect", "--format", template, &self.container(node)]).text().trim().to_owned()
    }

    pub fn address(&self, node: usize) -> String {
        format!("127.0.0.1:{}0{}", self.ports, node - 1)
    }

    /// The host's CLI, through a node's published port.
    pub fn kruh(&self, node: usize, args: &[&str], stdin: &str) -> Ran {
        let address = self.address(node);
        let mut kruh = binary("kruh");
        run(
            kruh.args(["--node", &address, "--timeout", &TIMEOUT.as_secs().to_string()]).args(args),
            stdin.as_bytes(),
        )
    }

    pub fn read_all(&self, node: usize) -> String {
        let records = self.kruh(node, &["range", "-o", "json"], "").json();
        column(&records, "value").into_iter().map(|value| value + "\n").collect()
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", String::from_utf8_lossy(&self.compose(&["logs"]).stdout));
        }
        self.compose(&["down", "--volumes"]);
        docker(&["network", "rm", &format!("{}_island", self.name)]);
        docker(&["image", "rm", &self.name]);
    }
}
