//! Made-up flights, with the size and the columns of the `nycflights13` table.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use rusqlite::types::Value;

pub const ROWS: i64 = 336_776;

pub const COLUMNS: [&str; 19] = [
    "year",
    "month",
    "day",
    "dep_time",
    "sched_dep_time",
    "dep_delay",
    "arr_time",
    "sched_arr_time",
    "arr_delay",
    "carrier",
    "flight",
    "tailnum",
    "origin",
    "dest",
    "air_time",
    "distance",
    "hour",
    "minute",
    "time_hour",
];

const CARRIERS: [&str; 12] =
    ["UA", "B6", "EV", "DL", "AA", "MQ", "US", "9E", "WN", "VX", "FL", "AS"];
const ORIGINS: [&str; 3] = ["EWR", "JFK", "LGA"];
const DESTINATIONS: [&str; 10] =
    ["ORD", "ATL", "LAX", "BOS", "MCO", "CLT", "SFO", "FLL", "MIA", "DCA"];
const CANCELLED_SHARE: f64 = 0.025;

/// The same rows each time.
pub fn rows() -> impl Iterator<Item = [Value; 19]> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    (0..ROWS).map(move |number| row(number, &mut rng))
}

fn row(number: i64, rng: &mut Xoshiro256PlusPlus) -> [Value; 19] {
    let day_of_year = number * 12 * 28 / ROWS;
    let (month, day) = (day_of_year / 28 + 1, day_of_year % 28 + 1);
    let (hour, minute): (i64, i64) = (rng.random_range(5..24), rng.random_range(0..60));
    let scheduled = 60 * hour + minute;
    let air_time: i64 = rng.random_range(20..400);
    // Most flights are about on time, and a few are hours late.
    let delay = (rng.random::<f64>().powi(4).ln() * -10.0) as i64 - 20;
    let arrival_delay = delay + rng.random_range(-20..20);
    let has_flown = !rng.random_bool(CANCELLED_SHARE);
    let if_flown = |number: i64| Value::from(has_flown.then_some(number));
    let clock = |minutes: i64| minutes / 60 % 24 * 100 + minutes % 60;
    let [carrier, origin, destination] = [&CARRIERS[..], &ORIGINS, &DESTINATIONS]
        .map(|names| Value::from(names.choose(rng).map(|name| name.to_string())));
    [
        2013.into(),
        month.into(),
        day.into(),
        if_flown(clock(scheduled + delay)),
        clock(scheduled).into(),
        if_flown(delay),
        if_flown(clock(scheduled + air_time + arrival_delay)),
        clock(scheduled + air_time).into(),
        if_flown(arrival_delay),
        carrier,
        rng.random_range(1..6000).into(),
        format!("N{}", rng.random_range(10_000..14_000)).into(),
        origin,
        destination,
        if_flown(air_time),
        (air_time * 7).into(),
        hour.into(),
        minute.into(),
        format!("2013-{month:02}-{day:02} {hour:02}:00:00").into(),
    ]
}
