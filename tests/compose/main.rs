//! The project's compose file and the last stage of its Dockerfile, with binaries built here. It
//! needs Docker on Linux, but no registry.

#[path = "../support.rs"]
#[expect(dead_code, reason = "the tests with processes use the rest")]
mod support;

use std::{fs, net::TcpListener, process::Command};

use support::{PATIENCE, Ran, binary, build, cargo, column, eventually, items, root, run};

/// Stands in for the build stage, which needs a base image.
const LOCAL_BUILD_STAGE: &str = "FROM scratch AS build\nCOPY out /out\n";
const STATIC_LINKING: &str = "-C target-feature=+crt-static";
const NODES: usize = 5;

fn docker(args: &[&str]) -> Ran {
    run(Command::new("docker").args(args), b"")
}

/// A compose project with a name, an image and ports of its own. Dropping it removes them all.
struct Project {
    name: String,
    /// Takes the place of the 74 in the published ports, 7400 to 7484.
    ports: u16,
    folder: tempfile::TempDir,
}

impl Project {
    fn new() -> Self {
        let is_free = |ports: u16| {
            (0..5)
                .chain(80..85)
                .all(|last| TcpListener::bind(("127.0.0.1", ports * 100 + last)).is_ok())
        };
        let (name, folder) =
            (format!("kruh-test-{}", std::process::id()), tempfile::tempdir().unwrap());
        let ports = (174..320).find(|&ports| is_free(ports)).unwrap();
        // All else stays as it is. These two must not clash with a cluster that is in use.
        let file = fs::read_to_string(root().join("docker-compose.yml")).unwrap();
        let file = file.replace("\"127.0.0.1:74", &format!("\"127.0.0.1:{ports}"));
        let file = file.replace("image: kruh", &format!("image: {name}"));
        fs::write(folder.path().join("docker-compose.yml"), file).unwrap();
        Self { name, ports, folder }
    }

    fn build_image(&self) {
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

    fn compose(&self, args: &[&str]) -> Ran {
        let has_plugin = docker(&["compose", "version"]).code == Some(0);
        let mut compose = Command::new(if has_plugin { "docker" } else { "docker-compose" });
        compose
            .args(has_plugin.then_some("compose"))
            .current_dir(&self.folder)
            .args(["--project-name", &self.name]);
        run(compose.args(args), b"")
    }

    fn inspect(&self, node: usize, template: &str) -> String {
        let container = self.compose(&["ps", "-q", &format!("node{node}")]).text();
        docker(&["inspect", "--format", template, container.trim()]).text().trim().to_owned()
    }

    /// The host's CLI, through a node's published port.
    fn kruh(&self, node: usize, args: &[&str], stdin: &str) -> Ran {
        let address = format!("127.0.0.1:{}0{}", self.ports, node - 1);
        let mut kruh = binary("kruh");
        run(
            kruh.args(["--node", &address, "--timeout", &PATIENCE.as_secs().to_string()])
                .args(args),
            stdin.as_bytes(),
        )
    }

    fn read_all(&self, node: usize) -> String {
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
        docker(&["image", "rm", &self.name]);
    }
}

#[test]
fn five_containers_keep_every_key_when_one_stops_and_when_all_are_replaced() {
    let project = Project::new();
    project.build_image();
    project.compose(&["up", "--detach", "--no-build"]).expect(0);
    project.kruh(1, &["wait", "--nodes", "5"], "").expect(0);
    for node in 1..=NODES {
        eventually("the container is healthy", || {
            (project.inspect(node, "{{.State.Health.Status}}") == "healthy").then_some(())
        });
        assert_eq!(project.inspect(node, "{{.Config.User}}"), "65532:65532");
        let published = project.inspect(
            node,
            "{{range .HostConfig.PortBindings}}{{range .}}{{.HostIp}} {{end}}{{end}}",
        );
        assert_eq!(published, "127.0.0.1 127.0.0.1");
    }

    let rows = items(300);
    project.kruh(2, &["import", "-", "--key", "id"], &rows).expect(0);
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let url = format!("http://127.0.0.1:{}84/v1/tables/default/keys/item00000", project.ports);
    assert_eq!(
        Some(&*agent.get(url).call().unwrap().body_mut().read_to_string().unwrap()),
        rows.lines().next()
    );

    project.compose(&["stop", "node1"]).expect(0);
    assert_eq!(project.read_all(3), rows);
    for (n, row) in rows.lines().enumerate() {
        assert_eq!(project.kruh(4, &["get", &format!("item{n:05}")], "").text(), row);
    }

    project.compose(&["down"]).expect(0);
    project.compose(&["up", "--detach", "--no-build"]).expect(0);
    project.kruh(5, &["wait", "--nodes", "5"], "").expect(0);
    assert_eq!(project.read_all(1), rows);
}
