//! The examples that the docs point to.

use std::{
    fs::{self, File},
    process::Command,
    sync::Once,
};

use crate::{
    cluster::Cluster,
    support::{binaries, cargo, root, run},
};

/// Runs one at each node at once, and gives their lines in the order in which they were printed.
fn together(name: &str, cluster: &Cluster) -> Vec<String> {
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let release = binaries().ends_with("release").then_some("--release");
        run(cargo().args(["build", "--workspace", "--examples"]).args(release), b"").expect(0);
    });
    let printed = File::options().create(true).append(true).open(cluster.path("printed")).unwrap();
    let start = |address| {
        let mut example = Command::new(binaries().join("examples").join(name));
        example.arg(address).stdout(printed.try_clone().unwrap()).spawn().unwrap()
    };
    for mut running in cluster.nodes.iter().map(|node| start(&node.address)).collect::<Vec<_>>() {
        assert!(running.wait().unwrap().success());
    }
    fs::read_to_string(cluster.path("printed")).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn the_quickstart_runs() {
    assert_eq!(
        together("quickstart", &Cluster::start(1, &[])),
        ["get: {\"metres\": 2655}", "range: rysy", "range: snezka", "top: gerlach", "top: rysy"]
    );
}

#[test]
fn the_counter_gives_no_number_twice() {
    let printed = together("counter", &Cluster::start(3, &[]));
    let mut numbers: Vec<u64> = printed.iter().map(|line| line.parse().unwrap()).collect();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(1..=30));
}

#[test]
fn the_transfer_is_paid_once_however_many_ask() {
    let mut printed = together("transfer", &Cluster::start(3, &[]));
    printed.sort();
    let wanted = [
        ("invoice-1: paid", 6),
        ("invoice-2: too little money", 3),
        ("lowest Integer(30), total Integer(200)", 3),
    ];
    assert_eq!(printed, wanted.map(|(line, times)| vec![line; times]).concat());
}

#[test]
fn the_lock_has_one_holder_at_a_time() {
    let printed = together("lock", &Cluster::start(3, &[]));
    assert_eq!(printed.len(), 6);
    for turn in printed.chunks(2) {
        assert_eq!(turn[0].replace("locked at", "unlocking"), turn[1], "{printed:?}");
    }
}

#[test]
fn the_curl_script_runs() {
    let cluster = Cluster::start(1, &[]);
    let printed =
        run(Command::new(root().join("demo/curl")).arg(&cluster.nodes[0].http), b"").text();
    let wanted = [
        "{\"metres\": 2501}\n200\n412\n{\"key\":\"snezka\",",
        "\"expires\":\"",
        "{\"highest\":2500}\nevent: start\n",
        "event: put\ndata: {\"key\":\"rysy\",",
    ];
    assert!(wanted.iter().all(|part| printed.contains(part)), "{printed}");
}
