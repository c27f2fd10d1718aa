"""Seeded sequences of commands must get the replies that a real Valkey gives.

Commands that only read or replace a string keep off the hashes, since they take any value here.
"""

import os
import random
import socket
import subprocess
from collections.abc import Iterator
from typing import Any

import pytest
from daemons import Cluster, eventually, own_loopback
from wire import Command, Wire

SEEDS = range(int(os.environ.get("KRUH_REDIS_SEEDS", 6)))
BATCHES = 120

TEXTS = [b"", b"a", b"007", b"1.5", b"-0", b" 1", b"\xff\0\r\n", b'"\\', "žába", b"\xed\xb2\x80"]
INTEGERS = [0, 1, -1, 2, 5, -7, 2**63 - 1, -(2**63), 2**63, "+1", "01", "x"]
# Each is a sum of powers of two, so Valkey's binary fractions and Kruh's decimal ones agree.
FLOATS = ["0.5", "-1.25", "3", "1e3", ".5", "2.", "x", "nan", ""]
# These are whole days apart, so no reply depends on the moment at which a command runs.
MOMENTS = [4102444800, 4102531200, 4102617600, 1, 0, -1, "x"]
SCRIPTS = [
    "return {1, 'a', 2.9, {false, true}, {ok = 'FINE'}, nil, 3}",
    "return redis.call('get', KEYS[1])",
    "return redis.call('incrby', KEYS[1], 2 * 3) % 7",
    "return redis.pcall('hget', KEYS[2], ARGV[1])",
    "return redis.call('set', KEYS[1], ARGV[1]).ok",
    "return #redis.call('hgetall', KEYS[2])",
    "return redis.pcall('incr', KEYS[1], 'extra').err ~= nil",
    "return redis.error_reply('MINE ' .. #ARGV[1])",
    "redis.call('set', 's1', 1.5) return redis.call('exists', 's1', 's2', KEYS[1])",
    "return cjson.encode({cjson.decode('{\"a\": [1, 2.5, null, true]}'), 'x'})",
    "return {redis.sha1hex(ARGV[1]), string.format('%.2f', 1 / 3), tostring(10 / 2), 1 / 4 .. ''}",
    "return {bit.band(-1, 255), bit.lshift(1, 31), bit.bnot(0), bit.tohex(255), bit.bxor(1, 2, 4)}",
    "return {cjson.encode({1, 2, nil, 'a/b'}), {map = {a = 1}}, redis.error_reply('boom').err}",
    "#!lua flags=no-writes\nreturn redis.call('set', KEYS[1], 1)",
    "local keys = redis.call('keys', 's*') table.sort(keys) return keys",
]


@pytest.fixture(scope="module")
def valkey(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    host = own_loopback()
    command = ["valkey-server", "--bind", host, "--port", "16379", "--save", ""]
    folder = tmp_path_factory.mktemp("valkey")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((host, 16379)) == 0

        try:
            eventually("Valkey listens", listens)
            yield f"{host}:16379"
        finally:
            server.kill()


def random_command(rng: random.Random) -> Command:
    def one(*choices: Any) -> Any:
        return rng.choice(choices)

    def some(*options: list[Any]) -> list[Any]:
        return [word for option in rng.sample(options, rng.randrange(3)) for word in option]

    string, other = one("s1", "s2", "s3"), one("s1", "s2", "s3")
    row, key = one("h1", "h2"), one("s1", "s2", "s3", "h1", "h2")
    field, value = one("a", "A", "", b"\xfe", "_key"), one(*TEXTS, *INTEGERS)
    number, small, moment = one(*INTEGERS), rng.randrange(-6, 7), one(*MOMENTS)
    expiries = [["exat", moment], ["PXAT", 4102444800123]]
    return one(
        [one("get", "strlen", "getdel"), string],
        [
            "set",
            one(string, string, "s1"),
            value,
            *some(["nx"], ["XX"], ["get"], ["keepttl"], *expiries),
        ],
        [one("setnx", "getset"), string, value],
        ["append", one(string, key), value],
        [one("setex", "psetex"), string, one(0, -1, "x"), value],
        ["getex", string, *one([], ["persist"], ["exat", 4102444800], ["what"])],
        ["mget", string, other],
        [one("mset", "msetnx"), string, value, other, *one([small], [small], [])],
        ["getrange", string, small, rng.randrange(-6, 7)],
        ["setrange", one(string, key), small, value],
        [one("incr", "decr"), one(string, key)],
        [one("incrby", "decrby"), one(string, key), number],
        ["incrbyfloat", "f", one(*FLOATS)],
        [one("del", "unlink", "exists", "touch"), key, other, key],
        [one("type", "persist", "expiretime", "pexpiretime"), key],
        ["expireat", key, moment, *some(["nx"], ["xx"], ["gt"], ["LT"])],
        [one("expire", "pexpire"), key, one(0, -5, "x")],
        [one("ttl", "pttl"), one("f", "none")],
        [one("rename", "renamenx"), *one([string, other], [row, "h2"])],
        ["copy", *one([string, other], [row, "h2"]), *some(["replace"], ["db", 1])],
        [one("hset", "hmset"), row, field, value, *one([], ["b", small], ["odd"])],
        ["hsetnx", row, field, value],
        [one("hget", "hexists", "hstrlen", "hdel"), one(row, row, row, string), field],
        [one("hmget", "hdel"), row, field, "b", field],
        [one("hgetall", "hlen", "hkeys", "hvals"), row],
        ["hincrby", row, field, number],
        ["hincrbyfloat", row, "f", one(*FLOATS)],
        ["hscan", row, 0, *some(["match", "[a-b]"], ["count", 5]), *one([], ["novalues"])],
        ["keys", one("s1*", "h[^1]", "s[3]")],
        ["eval", one(*SCRIPTS), 2, string, row, value],
        ["select", one(0, 0, 0, 1)],
        one(["ping"], ["echo", value], ["get"], ["nonsense", 1]),
    )


def random_batch(rng: random.Random) -> list[Command]:
    commands = [random_command(rng) for _ in range(rng.choice([1, 3, 10, 40]))]
    if rng.random() < 0.6:
        return commands
    split = rng.randrange(min(len(commands), 4))
    # The watched key exists, since an absent one may give a needless nil.
    watch: list[Command] = [["set", "w", 0], ["watch", "w"], *rng.choice([[], [], [["incr", "w"]]])]
    end = rng.choice(["exec"] * 5 + ["discard"])
    return [*watch, *commands[:split], ["multi"], *commands[split : split + 8], [end]]


def comparable(reply: Any) -> Any:
    """An error counts by its code, since its wording changes between releases."""
    if isinstance(reply, list):
        return [comparable(item) for item in reply]
    return reply.split()[0] if isinstance(reply, str) and reply.startswith("-") else reply


@pytest.mark.parametrize("seed", SEEDS)
def test_replies_are_valkeys(seed: int, cluster: Cluster, valkey: str) -> None:
    rng = random.Random(seed)
    ours, theirs = Wire(cluster.nodes[seed % 3].redis_address), Wire(valkey)
    for wire in ours, theirs:
        wire.pipeline([["hello", 2 + seed % 2], ["flushall"]])
    for _ in range(BATCHES):
        batch = random_batch(rng)
        replies = zip(batch, ours.pipeline(batch), theirs.pipeline(batch), strict=True)
        for command, reply, wanted in replies:
            assert comparable(reply) == comparable(wanted), (command, reply, wanted, batch)
    assert ours.call("dbsize") == theirs.call("dbsize")
