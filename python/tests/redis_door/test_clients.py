"""Unchanged clients and libraries, and what Kruh adds to Redis."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import limits
import pytest
import redis
from daemons import Cluster, eventually
from django.core.cache.backends.redis import RedisCache


@pytest.mark.parametrize("program", ["redis-cli", "valkey-cli"])
def test_the_cli(program: str, cluster: Cluster) -> None:
    def cli(*arguments: str, lines: str = "") -> str:
        command = [program, "-u", f"redis://{cluster.nodes[0].redis_address}", *arguments]
        return subprocess.check_output(command, input=lines, text=True)

    assert cli(lines='set a "x y"\nget a\nhset h f 1\n') == "OK\nx y\n1\n"
    assert cli("-3", "--json", "hgetall", "h") == '{"f":"1"}\n'
    sets = "".join(f"SET k{n} {n}\r\n" for n in range(3000))
    assert "errors: 0, replies: 3000" in cli("--pipe", lines=sets)
    assert len(set(cli("--scan", "--pattern", "k1*").split())) == 1111
    assert "not supported: Kruh has no lists" in cli("lpush", "l", "x")


def test_a_lock_excludes_across_nodes(cluster: Cluster) -> None:
    def count(client: redis.Redis) -> None:
        for _ in range(20):
            with client.lock("lock", timeout=600, sleep=0.002):
                client.set("n", int(client.get("n") or 0) + 1)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(count, [node.redis() for node in cluster.nodes * 2]))
    assert cluster.nodes[0].redis().get("n") == b"120"


def test_djangos_cache(cluster: Cluster) -> None:
    cache = RedisCache(f"redis://{cluster.nodes[0].redis_address}/2", {})
    cache.set_many({"page": [b"\xfe"], "views": 7})
    assert (cache.get("page"), cache.decr("views"), cache.add("views", 0)) == ([b"\xfe"], 6, False)
    assert cluster.nodes[1].json("tables")[0]["table"] == "db2"
    cache.clear()
    assert cache.get("page") is None


def test_a_rate_limit_is_exact_and_can_be_reset(cluster: Cluster) -> None:
    urls = [f"redis://{node.redis_address}" for node in cluster.nodes]
    storages = [limits.storage.storage_from_string(url) for url in urls]
    limiters = [limits.strategies.FixedWindowRateLimiter(storage) for storage in storages]
    rate = limits.parse("25/day")
    with ThreadPoolExecutor(9) as threads:
        assert sum(threads.map(lambda limiter: limiter.hit(rate, "user"), limiters * 30)) == 25
    assert storages[0].reset() == 1
    assert limiters[1].hit(rate, "user")


def test_writers_of_a_hot_key_at_every_node_lose_nothing(cluster: Cluster) -> None:
    def write(number: int) -> None:
        client = cluster.nodes[number % 3].redis()
        for turn in range(25):
            client.hset("row", f"{number}/{turn}", 1)
            client.hincrby("row", "n")
            client.append("log", "x")
            client.eval(
                "redis.call('incr', 'undeclared') return redis.call('incr', KEYS[1])", 1, "n"
            )

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(write, range(12)))
    client = cluster.nodes[0].redis()
    assert (client.hlen("row"), client.hget("row", "n"), client.strlen("log")) == (301, b"300", 300)
    assert client.mget("n", "undeclared") == [b"300", b"300"]


def test_watch_sees_a_write_through_another_door(cluster: Cluster) -> None:
    with cluster.nodes[0].redis().pipeline() as pipe:
        pipe.watch("k")
        cluster.nodes[1].kruh("put", "k", "theirs")
        pipe.multi()
        with pytest.raises(redis.WatchError):
            pipe.set("other", "ours").execute()
    assert cluster.nodes[0].redis().mget("k", "other") == [b"theirs", None]


def test_watch_sees_an_absent_key_that_is_set_and_deleted_again(cluster: Cluster) -> None:
    other = cluster.nodes[1].redis()
    # After the first time, the key has a tombstone from before the WATCH.
    for command in [("SET", "other", "ours"), ("SET", "k", "ours"), ("GET", "other")]:
        with cluster.nodes[0].redis().pipeline() as pipe:
            pipe.watch("k")
            assert other.set("k", 1)
            assert other.delete("k")
            pipe.multi()
            pipe.execute_command(*command)
            with pytest.raises(redis.WatchError):
                pipe.execute()
    with cluster.nodes[0].redis().pipeline() as pipe:
        pipe.watch("k", "untouched")
        pipe.multi()
        assert pipe.set("other", "ours", nx=True).execute() == [True]


def test_a_script_that_lists_keys_keeps_new_ones_out(cluster: Cluster) -> None:
    book = "if #redis.call('keys', 'seat:*') < 5 then return redis.call('set', KEYS[1], 1) end"
    clients = [node.redis() for node in cluster.nodes]
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda n: clients[n % 3].eval(book, 1, f"seat:{n}"), range(12)))
    assert len(clients[0].keys("seat:*")) == 5


@pytest.mark.parametrize(
    "pairs",
    [[("k*", "k1"), ("k*", "k1")], [("p*", "q"), ("q*", "p")]],
    ids=["one key that is not read", "keys that are the prefixes"],
)
def test_of_two_scripts_that_find_no_key_only_one_writes(
    pairs: list[tuple[str, str]], cluster: Cluster
) -> None:
    # The loop gives the other script the time to list its keys too.
    claim = """if #redis.call('keys', ARGV[1]) > 0 then return 0 end
        for _ = 1, 3e6 do end
        redis.call('set', ARGV[2], 'x') return 1"""
    clients = [node.redis() for node in cluster.nodes]
    for _ in range(5):
        clients[0].flushdb()
        with ThreadPoolExecutor(2) as threads:
            claims = threads.map(lambda client, pair: client.eval(claim, 0, *pair), clients, pairs)
            assert sum(claims) == 1


def test_a_hash_is_a_row_and_a_row_is_a_hash(cluster: Cluster) -> None:
    node = cluster.nodes[0]
    node.kruh("put", "old", '{"N": 1.50, "tags": ["a"], "n": "41"}', "-t", "people")
    client = redis.Redis.from_url(f"redis://{node.redis_address}", single_connection_client=True)
    client.execute_command("SELECT", "People")
    assert client.hincrby("old", "n") == 42
    assert client.hgetall("old") == {b"N": b"1.50", b"tags": b'["a"]', b"n": b"42"}
    client.hset("new", mapping={"n": 100, "zip": "007"})
    assert client.hincrbyfloat("new", "n", 0.1) == 100.1
    rows = node.json("query", "SELECT n, zip FROM people ORDER BY n DESC")
    assert rows == [{"n": 100.1, "zip": "007"}, {"n": 42, "zip": None}]
    assert (client.type("new"), client.get("new")) == (b"hash", b'{"n":100.1,"zip":"007"}')
    client.flushall()
    assert client.dbsize() == 2


def test_string_commands_edit_json_but_no_hash(cluster: Cluster) -> None:
    client = cluster.nodes[0].redis()
    fields = {b"n": b"1", b"\xff": b' "a" '}
    client.hset("h", mapping=fields)
    for edit in [["append", "x"], ["setrange", 1, "x"], ["incr"], ["incrbyfloat", 1.5]]:
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            client.execute_command(edit[0], "h", *edit[1:])
    assert client.hgetall("h") == fields
    for key, part in [("lines", b'{"n":1}\n'), ("spaced", b'{"n": 1}'), ("empty", b"{}")]:
        client.append(key, part)
        client.append(key, part)
        assert client.get(key) == 2 * part


def test_a_flush_also_deletes_a_busy_counter(cluster: Cluster) -> None:
    client, start = cluster.nodes[0].redis(), 10**9
    client.mset({f"k{n}": 1 for n in range(500)} | {"visits": start})
    with ThreadPoolExecutor(1) as thread:
        flush = thread.submit(cluster.nodes[1].redis().flushall)
        while not flush.done():
            client.incr("visits")
        assert flush.result()
    assert client.incr("visits") < start
    assert client.keys() == [b"visits"]


def test_keys_expire(cluster: Cluster) -> None:
    client = cluster.nodes[0].redis()
    client.set("k", 1, ex=1000)
    client.incr("k")
    client.append("k", "0")
    client.rename("k", "moved")
    assert 900 < client.ttl("moved") <= 1000
    assert client.pexpire("moved", 30)
    eventually("the key is gone", lambda: client.get("moved") is None)


def test_a_scan_gives_each_key_once_through_any_nodes(cluster: Cluster) -> None:
    clients = [node.redis() for node in cluster.nodes]
    keys = [f"k{n}".encode() for n in range(2000)]
    clients[0].mset(dict.fromkeys(keys, 1))
    cluster.nodes[0].redis(db=1).mset({f"other{n}": 1 for n in range(500)})
    found, cursor = [], 0
    for page in range(len(keys)):
        cursor, more = clients[page % 3].scan(cursor, count=50)
        found += more
        assert len(more) <= 50
        # Deleting what has been found must not make the scan skip any.
        clients[0].delete("none", *more)
        if cursor == 0:
            break
    assert sorted(found) == sorted(keys)
    clients[0].hset("row", "f", 1)
    clients[0].set("text", 1)
    assert list(clients[1].scan_iter(_type="hash")) == [b"row"]


def test_large_pipelines_and_commands(cluster: Cluster) -> None:
    client = cluster.nodes[0].redis()
    # The client reads no reply before it has sent all, which is more than sockets hold.
    pipe = client.pipeline(transaction=False)
    value = bytes(1 << 20)
    for n in range(24):
        pipe.set(n, value).get(n)
    assert pipe.execute() == [True, value] * 24
    for n in range(24):
        pipe.strlen(n)
    assert pipe.execute() == [1 << 20] * 24
    with pytest.raises(redis.ResponseError, match="at most 16 MiB"):
        client.mget(range(24))
    assert client.delete(*range(24)) == 24
    with pytest.raises(redis.ResponseError, match="at most 10000 keys"):
        client.mset(dict.fromkeys(range(10_001), 1))
    with pytest.raises(redis.ResponseError, match="at most 4 MiB"):
        client.setrange("k", 1 << 40, "x")
    assert client.dbsize() == 0
