//! Disks that fill up, and files that are damaged.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    cluster::{Cluster, Daemon},
    support::{eventually, items, run},
};

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn journals(node: &Daemon) -> Vec<PathBuf> {
    let mut journals = files(&node.data_dir);
    journals.retain(|path| path.extension().is_some_and(|extension| extension == "jnl"));
    journals.sort();
    journals
}

fn zero_a_block(path: &Path, offset: u64) {
    File::options().write(true).open(path).unwrap().write_all_at(&[0; 4096], offset).unwrap();
}

#[test]
fn a_store_that_has_silently_lost_commits_is_refused() {
    let mut cluster = Cluster::start(1, &[]);
    let node = &mut cluster.nodes[0];
    node.import(&items(2000));
    node.kill();
    let journal = journals(node).remove(0);
    zero_a_block(&journal, 64 << 10);
    let damaged = fs::read(&journal).unwrap();
    node.refuses(&[], 1, "damaged");
    // The store has cut its journal short by now, and must not pass for whole.
    node.refuses(&[], 1, "damaged");
    let kept = node.data_dir.join("store.damaged").join(journal.file_name().unwrap());
    assert!(fs::read(kept).unwrap() == damaged);
}

#[test]
fn damage_to_any_file_ends_in_the_right_answer_or_a_refusal() {
    let mut cluster = Cluster::start(1, &[]);
    let rows = items(300);
    cluster.nodes[0].import(&rows);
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
            if eventually(&what, || {
                let is_serving =
                    copy.kruh(&["wait", "--nodes", "1", "--timeout", "200ms"]).code == Some(0);
                (is_serving || !copy.is_running()).then_some(is_serving)
            }) {
                assert!(copy.export() == rows, "{what}");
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
