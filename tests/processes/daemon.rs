//! `kruhd` refuses what would be unsafe, and names the cause.

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::{
    cluster::Cluster,
    support::{binary, run},
};

#[test]
fn only_holders_of_the_secret_get_in() {
    let folder = tempfile::tempdir().unwrap();
    let flag = |name: &str, secret: &str| {
        fs::write(folder.path().join(name), secret).unwrap();
        format!("--secret-file={}", folder.path().join(name).display())
    };
    let (right, wrong) = (
        flag("right", "a secret that is long enough\n"),
        flag("wrong", "another that is long enough"),
    );
    let mut cluster = Cluster::start(2, &[&right]);
    let node = &cluster.nodes[0];
    node.kruh(&["put", "k", "v"]).expect(0);
    let get = |flags: &[&str]| {
        run(binary("kruh").args(["--node", &node.address, "get", "k"]).args(flags), b"")
    };
    assert_eq!(get(&[&flag("saved on Windows", "a secret that is long enough\r\n")]).text(), "v");
    get(&[]).refused(6, "needs the cluster secret");
    get(&[&wrong]).refused(6, "different secret");
    get(&[&flag("short", "1234")]).refused(2, "16 to 4096 bytes");
    assert_eq!(node.http("GET", "/v1/tables/default/keys/k", &[], b"").status, 401);
    assert_eq!(node.http("GET", "/readyz", &[], b"").status, 200);

    let join = format!("--join={}", node.address);
    cluster.daemon("stranger", &[&wrong]).refuses(&[&join], 1, "different secret");
    cluster.daemon("stranger", &[]).refuses(&[&join], 1, "needs the cluster secret");
    cluster.settle();

    cluster.nodes[1].terminate();
    cluster.daemon("node1", &[&wrong]).refuses(&[], 1, "different secret");
}

#[test]
fn unsafe_flags_are_refused() {
    let cluster = Cluster::start(1, &[]);
    let mut other = cluster.daemon("other", &[]);
    other.listen = cluster.nodes[0].address.clone();
    other.refuses(&[], 1, "Address already in use");
    other.listen = "0.0.0.0:0".to_owned();
    other.refuses(&[], 2, "give --secret-file, or --insecure");
    other.move_elsewhere();
    other.refuses(&["--advertise=0.0.0.0:7400"], 2, "give --advertise");
    other.refuses(&["--replicas=0"], 2, "1..=9");
    other.refuses(&["--log=verbose"], 2, "\"debug\"");
    run(other.command(&[]).env("KRUH_REPLACE_AFTER", "soon"), b"").refused(2, "a duration");
    assert!(!other.data_dir.exists());
}

#[test]
fn a_directory_that_must_not_be_used_is_refused() {
    let mut cluster = Cluster::start(3, &[]);
    let join = format!("--join={}", cluster.nodes[0].address);
    cluster.daemon("node1", &[]).refuses(&[], 1, "in use by another kruhd");

    cluster.nodes[1].terminate();
    let mut clone = cluster.daemon("clone", &[]);
    run(Command::new("cp").arg("-R").args([&cluster.nodes[1].data_dir, &clone.data_dir]), b"")
        .expect(0);
    cluster.nodes[1].start(&[]);
    cluster.settle();
    clone.refuses(&[&join], 1, "clone");

    let mut foreign = cluster.daemon("foreign", &[]);
    foreign.start(&[]);
    foreign.kruh(&["wait", "--nodes", "1"]).expect(0);
    foreign.terminate();
    foreign.refuses(&[&join], 1, "another cluster");

    fs::write(foreign.data_dir.join("format"), "3\n").unwrap();
    foreign.refuses(&[], 1, "format 3");
    cluster.settle();
}

#[test]
fn a_node_waits_for_the_one_that_it_joins_and_never_founds_instead() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.nodes[0].kruh(&["put", "k", "v"]).expect(0);
    cluster.nodes[0].terminate();
    let mut joiner = cluster.daemon("joiner", &[]);
    joiner.start(&[&format!("--join={}", cluster.nodes[0].address)]);
    joiner.until_logged("connection refused");
    assert_eq!(joiner.http("GET", "/healthz", &[], b"").status, 200);
    assert_eq!(joiner.http("GET", "/readyz", &[], b"").status, 503);
    joiner.terminate();

    joiner.start(&[]);
    cluster.nodes[0].start(&[]);
    joiner.kruh(&["wait", "--nodes", "2"]).expect(0);
    assert_eq!(joiner.kruh(&["get", "k"]).text(), "v");
}

#[test]
fn empty_variables_count_as_unset_and_a_hangup_does_no_harm() {
    let cluster = Cluster::start(0, &[]);
    let mut node = cluster.daemon("node", &[]);
    let names =
        ["KRUH_LOG", "KRUH_JOIN", "KRUH_EXPECT", "KRUH_ZONE", "KRUH_SECRET_FILE", "KRUH_TLS_KEY"];
    node.variables = names.map(|name| (name, "")).into();
    node.start(&[]);
    node.signal(Signal::HUP);
    node.kruh(&["put", "k", "v"]).expect(0);
    node.terminate();
}
