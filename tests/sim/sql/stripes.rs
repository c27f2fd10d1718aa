//! A node that holds a whole table reads it by itself, in stripes of keys.

use kruh_proto::Scalar;

use super::select;
use crate::{
    client::records,
    script::Kind,
    world::{Settings, simulate},
};

#[test]
fn stripes_give_each_row_once_and_in_order_also_where_a_replica_is_behind() {
    let mut settings = Settings::default().never_replacing();
    settings.tuning.stripe_bytes = 8 << 10;
    simulate(1, 3, settings, async |world| {
        let records = records(3000);
        world.load(0, &records).await;
        world.until_tidy().await;
        let backwards =
            select("SELECT count(*) FROM t WHERE _key BETWEEN 'key02900' AND 'key00100'");
        assert_eq!(world.sql(0, backwards).await.unwrap().rows, [[Scalar::Integer(0)]]);
        for (added, is_behind) in [(0, false), (60, true)] {
            let log =
                world.lose(|_, to, kind| to == 0 && matches!(kind, Kind::Accept | Kind::Compare));
            let mut keys: Vec<_> = records.iter().map(|(name, _)| name.clone()).collect();
            for name in keys
                .iter()
                .step_by(50)
                .take(added)
                .map(|name| format!("{name}+"))
                .collect::<Vec<_>>()
            {
                world.put(1, &name, "new").await.unwrap();
                keys.push(name);
            }
            keys.sort();
            let wanted: Vec<_> =
                keys.iter().map(|key| vec![Scalar::Text(key.clone().into())]).collect();
            assert!(
                world.sql(0, select("SELECT _key FROM t WHERE _value <> ''")).await.unwrap().rows
                    == wanted
            );
            let count = world.sql(0, select("SELECT count(*) FROM t")).await.unwrap().rows;
            assert_eq!(count, [[Scalar::Integer(keys.len() as i64)]]);
            // Without stripes, each other keeper would get one task for each query.
            let tasks = log.count(Kind::Scan);
            assert!(if is_behind { tasks > 10 } else { tasks == 0 }, "{tasks}");
        }
    });
}
