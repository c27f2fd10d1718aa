//! `backup` and `restore`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, eventually, items},
};

/// All tables' names and their records without their versions, and then the indexes.
fn contents(node: &Daemon) -> Vec<Value> {
    let mut all = Vec::new();
    for table in column(&node.json(&["tables"]), "table") {
        all.push(table.clone().into());
        for mut record in node.json(&["range", "-t", &table]) {
            record["table"] = table.clone().into();
            record.as_object_mut().unwrap().remove("version");
            all.push(record);
        }
    }
    all.extend(node.json(&["index", "list", "--all"]));
    all
}

#[test]
fn a_backup_restores_whole_into_a_cluster_of_another_size() {
    let (source, target) = (Cluster::start(1, &[]), Cluster::start(4, &[]));
    let (old, new, file) = (&source.nodes[0], &target.nodes[3], source.path("backup"));
    old.import(&items(3000));
    old.kruh(&["index", "create", "score"]).expect(0);
    old.kruh(&["index", "create", "later", "--force", "-t", "empty"]).expect(0);
    old.kruh_with_input(&["put", "--key-base64", "/wA=", "-t", "bytes"], vec![0xfe; 4 << 20])
        .expect(0);
    old.kruh(&["put", "lease", "", "--ttl", "1h", "-t", "bytes"]).expect(0);
    old.kruh(&["put", "gone", "v", "-t", "emptied"]).expect(0);
    old.kruh(&["delete", "gone", "-t", "emptied"]).expect(0);
    assert_eq!(old.json(&["backup", &file])[0]["rows"], 3002);
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);

    new.kruh_with_input(&["restore", "-"], old.kruh(&["backup", "-"]).expect(0).stdout).expect(0);
    assert!(contents(new) == contents(old));

    new.kruh(&["query", "SELECT count(*) FROM emptied"]).expect(0);

    let by_name = old.kruh(&["backup", "/dev/stdout"]).expect(0).stdout;
    new.kruh_with_input(&["restore", "--check", "-"], by_name).expect(0);

    new.kruh(&["put", "item00000", "changed"]).expect(0);
    new.kruh(&["put", "extra", "stays"]).expect(0);
    new.kruh(&["restore", &file]).refused(2, "already hold data: bytes, default");
    assert_eq!(new.kruh(&["get", "item00000"]).text(), "changed");
    new.kruh(&["restore", &file, "--overwrite"]).expect(0);
    old.kruh(&["put", "extra", "stays"]).expect(0);
    assert!(contents(new) == contents(old));
}

#[test]
fn a_damaged_backup_writes_nothing_and_a_failed_one_replaces_nothing() {
    let (mut source, target) = (Cluster::start(1, &[]), Cluster::start(1, &[]));
    let (file, new) = (source.path("backup"), &target.nodes[0]);
    source.nodes[0].import(&items(20_000));
    source.nodes[0].kruh(&["backup", &file]).expect(0);
    let whole = fs::read(&file).unwrap();
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    let damaged = [
        (changed(whole.len() - 100), "damaged"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (changed(13), "format 3"),
        (items(3).into(), "not a backup"),
    ];
    for (bytes, cause) in damaged {
        new.kruh_with_input(&["restore", "-"], bytes).refused(2, cause);
    }
    assert!(contents(new).is_empty());

    new.kruh(&["backup", &file]).refused(2, "another cluster");
    source.nodes[0].signal(Signal::STOP);
    let mut interrupted = source.nodes[0].cli(&["backup", &file]).spawn().unwrap();
    let has_draft = || {
        let mut entries = fs::read_dir(source.folder.path()).unwrap();
        entries.any(|entry| entry.unwrap().file_name().to_string_lossy().contains("draft"))
    };
    eventually("it has begun", || has_draft().then_some(()));
    kill_process(Pid::from_child(&interrupted), Signal::TERM).unwrap();
    assert!(!interrupted.wait().unwrap().success() && !has_draft());
    source.nodes[0].kill();
    source.nodes[0].kruh(&["backup", &file]).expect(4);
    assert_eq!(source.nodes[0].json(&["restore", "--check", &file])[0]["rows"], 20_000);
}

#[test]
fn a_key_that_has_expired_since_the_backup_stays_gone() {
    let cluster = Cluster::start(1, &[]);
    let (node, file) = (&cluster.nodes[0], cluster.path("backup"));
    eventually("a backup has the key", || {
        node.kruh(&["put", "k", "v", "--ttl", "1s"]).expect(0);
        (node.json(&["backup", &file])[0]["rows"] == 1).then_some(())
    });
    eventually("it expires", || (node.kruh(&["get", "k"]).code == Some(1)).then_some(()));
    assert!(node.kruh(&["restore", &file]).expect(0).stderr.contains("1 of its rows"));
    node.kruh(&["get", "k"]).expect(1);
    node.kruh(&["put", "k", "new"]).expect(0);
    assert_eq!(node.json(&["restore", &file, "--overwrite"])[0]["rows"], 0);
    assert_eq!(node.kruh(&["get", "k"]).text(), "new");
}

#[test]
fn a_backup_under_writes_has_all_that_was_acknowledged_before_it() {
    let (source, target) = (Cluster::start(3, &[]), Cluster::start(1, &[]));
    let (file, acknowledged, is_over) =
        (source.path("backup"), AtomicU64::new(0), AtomicBool::new(false));
    source.nodes[0].import(&items(20_000));
    let before = std::thread::scope(|scope| {
        scope.spawn(|| {
            for count in (1..).take_while(|_| !is_over.load(SeqCst)) {
                source.nodes[1].kruh(&["put", "item10000", &count.to_string()]).expect(0);
                acknowledged.store(count, SeqCst);
            }
        });
        let before =
            eventually("some writes", || Some(acknowledged.load(SeqCst)).filter(|&it| it > 2));
        let ran = source.nodes[2].kruh(&["backup", &file]);
        is_over.store(true, SeqCst);
        ran.expect(0);
        before
    });
    assert_eq!(target.nodes[0].json(&["restore", &file])[0]["rows"], 20_000);
    assert!(target.nodes[0].kruh(&["get", "item10000"]).text().parse::<u64>().unwrap() >= before);
}
