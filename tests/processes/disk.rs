//! Disks that fill up, and files that are damaged.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    cluster::{Cluster, Daemon},
    support::{column, eventually, items, run},
};

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn store_files(node: &Daemon, extension: &str) -> Vec<PathBuf> {
    let mut found = files(&node.data_dir.join("data"));
    found.retain(|path| path.extension().is_some_and(|own| own == extension));
    found.sort_by_key(|path| path.metadata().unwrap().len());
    found
}

/// In the middle of the largest such file.
fn flip_a_bit(node: &Daemon, extension: &str) {
    let path = store_files(node, extension).pop().unwrap();
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (mut byte, middle) = ([0], file.metadata().unwrap().len() / 2);
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[byte[0] ^ 4], middle).unwrap();
}

fn id_of(node: &Daemon) -> String {
    node.log().rsplit_once("this is node ").unwrap().1[..8].to_owned()
}

fn zero_a_block(path: &Path, offset: u64) {
    File::options().write(true).open(path).unwrap().write_all_at(&[0; 4096], offset).unwrap();
}

#[test]
fn a_lone_node_whose_log_is_damaged_is_refused_and_left_as_it_is() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.import(&items(2000));
    node.kill();
    zero_a_block(&store_files(node, "log")[0], 64 << 10);
    let contents = |node: &Daemon| {
        files(&node.data_dir)
            .into_iter()
            .map(|path| (fs::read(&path).unwrap(), path))
            .collect::<BTreeSet<_>>()
    };
    let before = contents(node);
    node.refuses(&[], 1, "has a damaged commit at byte");
    assert!(contents(node) == before);
}

#[test]
fn a_torn_commit_that_was_never_acknowledged_does_not_stop_a_start() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    let rows = items(100);
    node.import(&rows);
    let witness = node.data_dir.join("data/commits");
    let witnessed = fs::read(&witness).unwrap();
    let log = store_files(node, "log").remove(0);
    node.kruh_with_input(&["put", "torn"], vec![b'x'; 100_000]).expect(0);
    node.kill();
    // As if the power had gone during that commit's sync.
    let end = fs::read(&log).unwrap().iter().rposition(|&byte| byte != 0).unwrap() as u64;
    zero_a_block(&log, end / 4096 * 4096 - (32 << 10));
    node.refuses(&[], 1, "damaged");
    fs::write(witness, witnessed).unwrap();
    node.start(&[]);
    assert_eq!(node.export(), rows);
}

#[test]
fn a_scrub_mends_a_flipped_bit_and_a_node_with_a_damaged_log_is_replaced_at_once() {
    let mut cluster = Cluster::start(3, &["--replace-after=1h"]);
    // The daemon starts again by itself, and must then find its port in its flags.
    cluster.nodes[2].terminate();
    cluster.nodes[2].start(&[]);
    let rows = items(3000);
    cluster.nodes[0].import(&rows);
    cluster.settle();
    let results = |cluster: &Cluster| {
        let mut mended = column(&cluster.nodes[2].json(&["scrub"]), "mended");
        mended.sort();
        mended
    };
    assert_eq!(results(&cluster), ["false"; 3]);

    let first_id = id_of(&cluster.nodes[2]);
    flip_a_bit(&cluster.nodes[2], "table");
    assert_eq!(results(&cluster), ["false", "false", "true"]);
    let second_id = id_of(&cluster.nodes[2]);
    cluster.nodes[2].find_addresses();
    let has_been_mended = |node: &Daemon| {
        let metrics = String::from_utf8(node.http("GET", "/metrics", &[], b"").body).unwrap();
        !metrics.contains("kruh_disk_mended_timestamp_seconds 0\n")
    };
    assert!(has_been_mended(&cluster.nodes[2]) && !has_been_mended(&cluster.nodes[0]));
    assert_ne!(first_id, second_id);
    cluster.nodes[2].until_logged("the damaged files are deleted");

    cluster.nodes[0].import(&rows);
    cluster.settle();
    cluster.nodes[2].kill();
    let log = store_files(&cluster.nodes[2], "log").pop().unwrap();
    zero_a_block(&log, 0);
    cluster.nodes[2].start(&[]);
    cluster.nodes[2].until_logged("the damaged files are deleted");
    assert_ne!(id_of(&cluster.nodes[2]), second_id);
    assert!(!cluster.nodes[2].data_dir.join("damaged").exists());

    cluster.nodes[0].kill();
    assert_eq!(cluster.nodes[2].export(), rows);
    cluster.nodes[1].kruh(&["scrub", "--timeout=1"]).refused(4, "is down");
}

#[test]
fn damage_to_any_file_ends_in_the_right_answer_or_a_refusal() {
    let mut cluster = Cluster::start(1, &[]);
    let rows = items(300);
    cluster.nodes[0].import(&rows);
    // That puts the rows into tables.
    cluster.nodes[0].kruh(&["scrub"]).expect(0);
    cluster.nodes[0].kruh(&["put", "k", "v", "-t", "other"]).expect(0);
    cluster.nodes[0].kill();
    let (original, mut refusals) = (&cluster.nodes[0].data_dir, 0);
    let damages: [fn(&Path); 4] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, "").unwrap(),
        |path| zero_a_block(path, 0),
        |path| {
            File::options().write(true).open(path).unwrap().write_all_at(b"\xa5\xa5", 6).unwrap()
        },
    ];
    for file in files(original) {
        for (kind, damage) in damages.iter().enumerate() {
            let mut copy = cluster.daemon("copy", &[]);
            let _ = fs::remove_dir_all(&copy.data_dir);
            run(Command::new("cp").arg("-R").args([original, &copy.data_dir]), b"").expect(0);
            damage(&copy.data_dir.join(file.strip_prefix(original).unwrap()));
            copy.start(&[]);
            let what = format!("damage {kind} to {}", file.display());
            let is_serving = eventually(&what, || {
                let is_up = copy.kruh(&["status", "--timeout", "200ms"]).code == Some(0);
                (is_up || !copy.is_running()).then_some(is_up)
            });
            if is_serving {
                // Damage that a start does not meet is found by a scrub.
                match copy.kruh(&["scrub", "--timeout", "2"]) {
                    scrub if scrub.code == Some(0) => assert!(copy.export() == rows, "{what}"),
                    scrub => drop(scrub.refused(4, "is damaged")),
                }
            } else {
                refusals += 1;
                assert_eq!(copy.exit_code(), Some(1), "{what}");
                assert!(copy.log().contains("damaged") && !copy.log().contains("panic"), "{what}");
            }
        }
    }
    assert!(refusals >= 8, "{refusals}");
}

/// A limit on the size of files stands in for a full disk, since it needs no privileges.
#[cfg(target_os = "linux")]
#[test]
fn a_node_whose_disk_fills_waits_for_room_while_the_others_carry_on() {
    use rustix::process::{Resource, Rlimit, prlimit};

    let mut cluster = Cluster::start(3, &[]);
    // The daemon starts again by itself, and must then find its port in its flags.
    cluster.nodes[2].terminate();
    cluster.nodes[2].start(&[]);
    cluster.settle();
    let limit = |node: &Daemon, current| {
        prlimit(Some(node.pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap()
    };
    limit(&cluster.nodes[2], Some(8 << 10));
    let rows = items(3000);
    eventually("the import succeeds", || {
        let import = cluster.nodes[0].kruh_with_input(&["import", "-", "--key", "id"], &rows);
        (import.code == Some(0)).then_some(())
    });
    cluster.nodes[2].until_logged("this node waits for room");
    cluster.nodes[2].kruh(&["get", "item00001"]).refused(4, "its disk is full");
    eventually("the status names the cause", || {
        cluster.nodes[0].kruh(&["status"]).text().contains("its disk is full").then_some(())
    });

    // Without the other, it would be the second copy.
    cluster.nodes[1].kill();
    assert_ne!(
        cluster.nodes[0].kruh(&["put", "k", "v", "-t", "t", "--timeout", "1"]).code,
        Some(0)
    );
    limit(&cluster.nodes[2], None);
    cluster.settle();
    cluster.nodes[0].kill();
    cluster.nodes[1].start(&[]);
    assert_eq!(cluster.nodes[2].export(), rows);
}
