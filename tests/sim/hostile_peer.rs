//! Whatever a peer sends, a node does not panic. Peers are trusted with the data, so nothing more
//! is promised.

use std::time::Duration;

use kruh_messages::Request;
use kruh_proto::{
    codec,
    query::{Algorithm, QueryKind, TopK},
};
use tokio::time::{sleep, timeout};

use crate::{
    client::{query, records},
    index::by,
    script::Kind::*,
    txn::{add, get, prefix_absent, put},
    watch::Watcher,
    world::{Settings, World, simulate},
};

/// Changes a byte, or puts the largest integer where a small one may have been.
fn damage(world: &World, request: &Request) -> Option<Request> {
    let mut bytes = codec::encode(request).to_vec();
    let at = world.random(0..bytes.len() as u64) as usize;
    match world.random(0..3) {
        0 => drop(bytes.splice(at..=at, codec::encode(&u64::MAX))),
        1 => bytes[at] = world.random(0..4) as u8,
        _ => bytes[at] = world.random(0..256) as u8,
    }
    codec::decode(&bytes).ok()
}

#[test]
fn damaged_requests_that_still_decode_panic_no_node() {
    for seed in 0..12 {
        simulate(seed, 3, Settings::default().small_leaves(), async |world| {
            let log = world.lose(|_, _, _| false);
            world.load(0, &records(40)).await;
            let mut watcher = Watcher::new(world, "key");
            watcher.until_current().await;
            world.put_for(0, "key00002", "brief", Duration::from_secs(1)).await.unwrap();
            watcher.until_current().await;
            world.create_index("_value").await;
            world.write(1, "key00001", None, None).await.unwrap();
            world.scan(2).await.unwrap();
            world.join();
            world.settle().await;
            world.until_tidy().await;
            world.scan(3).await.unwrap();
            let top_k =
                TopK { k: 3, by: "length(_key)".into(), ascending: true, algorithm: Algorithm::Fd };
            world.rows(2, &query(QueryKind::TopK(top_k))).await.unwrap();
            world.rows(1, &by("_value")).await.unwrap();
            let steps =
                vec![add("n", 1), put("key00003", "v"), prefix_absent("p"), get("key00004")];
            world.transact_once(0, steps, "id").await.unwrap();
            world.heal();

            let mut delivered = 0;
            for kind in [
                Steps, Steps, Register, Overlay, PreVote, Compare, Pointer, Other, Other, Other,
                Accept, Purge, Open, Stage, Install, Confirm, Promise, Retire, Pin, EndHold, Lock,
                LockTable, Resolve, Scan, Notify,
            ] {
                let requests = log.requests(|_, _, sent| sent == kind);
                for _ in 0..if requests.is_empty() { 0 } else { 100 } {
                    let Some(request) = damage(world, &world.pick(&requests)) else { continue };
                    let host = world.random(0..4) as usize;
                    let _ = timeout(Duration::from_millis(20), world.inspect(host, request)).await;
                    delivered += 1;
                }
            }
            sleep(Duration::from_secs(20)).await;
            assert!(delivered > 400, "{delivered}");
        });
    }
}
