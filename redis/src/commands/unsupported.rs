//! Redis's commands for what Kruh does not have, so that their error can say so.

use crate::reply::Fault;

const FAMILIES: [(&str, &str); 9] = [
    (
        "lists",
        "blmove blmpop blpop brpop brpoplpush lindex linsert llen lmove lmpop lpop lpos lpush lpushx lrange \
        lrem lset ltrim rpop rpoplpush rpush rpushx sort sort_ro",
    ),
    (
        "sets",
        "sadd scard sdiff sdiffstore sinter sintercard sinterstore sismember smembers smismember smove spop \
        srandmember srem sscan sunion sunionstore",
    ),
    (
        "sorted sets",
        "bzmpop bzpopmax bzpopmin geoadd geodist geohash geopos georadius georadiusbymember geosearch \
        geosearchstore zadd zcard zcount zdiff zdiffstore zincrby zinter zintercard zinterstore zlexcount zmpop \
        zmscore zpopmax zpopmin zrandmember zrange zrangebylex zrangebyscore zrangestore zrank zrem zremrangebylex \
        zremrangebyrank zremrangebyscore zrevrange zrevrangebylex zrevrangebyscore zrevrank zscan zscore zunion \
        zunionstore",
    ),
    (
        "streams",
        "xack xadd xautoclaim xclaim xdel xgroup xinfo xlen xpending xrange xread xreadgroup xrevrange \
        xsetid xtrim",
    ),
    (
        "pub/sub channels",
        "psubscribe publish pubsub punsubscribe spublish ssubscribe subscribe sunsubscribe \
        unsubscribe",
    ),
    ("bitmaps", "bitcount bitfield bitfield_ro bitop bitpos getbit setbit"),
    ("HyperLogLogs", "pfadd pfcount pfmerge"),
    ("functions", "fcall fcall_ro function"),
    (
        "expiries of fields",
        "hexpire hexpireat hexpiretime hgetex hpersist hpexpire hpexpireat hpexpiretime hpttl \
        hsetex httl",
    ),
];

pub(super) fn refusal(name: &str) -> Option<Fault> {
    let has_it = |(_, names): &&(_, &str)| names.split_whitespace().any(|own| own == name);
    let (family, _) = FAMILIES.iter().find(has_it)?;
    Some(Fault::new(format_args!("'{name}' is not supported: Kruh has no {family}")))
}
