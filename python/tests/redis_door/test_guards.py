"""Who may use the door, and what it does with too much."""

import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
import redis
from daemons import BINARIES, Cluster
from wire import Wire, encode

HALF_DONE = "redis.call('set', KEYS[1], 'half') "
TOO_MUCH = [
    ("while true do end", "stopped"),
    ("local function f() while true do pcall(f) end end f()", "stopped"),
    ("string.find(('a'):rep(3000), ('.-'):rep(12) .. 'b')", "stopped"),
    ("string.find(('a'):rep(300000), ('a?'):rep(300000))", "too complex"),
    ("string.find(('a'):rep(2e7), ('a'):rep(1e7) .. 'b', 1, true)", "stopped"),
    ("while true do redis.call('incr', 'n') end", "stopped"),
    ("return " + "(" * 200 + "ARGV" + (".a" * 500 + ")") * 200, "nested too deeply"),
    ("local s = 'x' while true do s = s .. s end", "memory"),
    ("local function f() return 1 + f() end f()", "overflow"),
    ("local t = {} t[1] = t return t", "128 levels"),
    ("local t = {'x'} for i = 1, 60 do t = {t, t} end return cjson.encode(t)", "64 MiB"),
    ("cjson.decode(('['):rep(100000))", "recursion"),
    ("for i = 1, 99 do redis.call('setrange', 'k' .. i, 4000000, 'x') end", "64 MiB"),
    ("return " + "(" * 50_000 + "1" + ")" * 50_000, "compiling"),
    ("return " + "ARGV[1] + " * 20_000 + "1", "compiling"),
    ("redis.call('hget', KEYS[1], 'f')", "WRONGTYPE"),
    ("redis.call('flushall')", "not allowed"),
    ("return redis.error_reply('NO way')", "NO way"),
    ("leak = 1", "readonly"),
    *(
        (f"return {name}", f"nonexistent global variable '{name}'")
        for name in ["io", "os", "require", "loadstring", "dofile", "debug", "getfenv", "print"]
    ),
]


@pytest.mark.parametrize(("script", "cause"), TOO_MUCH, ids=lambda text: text[:30])
def test_a_script_that_fails_writes_nothing(script: str, cause: str, cluster: Cluster) -> None:
    wire = Wire(cluster.nodes[0].redis_address)
    reply = wire.call("eval", HALF_DONE + script, 1, "k")
    assert reply.startswith("-") and cause in reply, reply
    assert wire.call("dbsize") == ":0"


def test_scripts_share_nothing_and_take_no_bytecode(cluster: Cluster) -> None:
    wire = Wire(cluster.nodes[0].redis_address)
    wire.call("eval", "string.upper = nil", 0)
    assert wire.call("eval", "return ('a'):upper()", 0) == b"A"
    assert "compiling" in wire.call("eval", b"\x06\x03\x01\x00", 0)
    assert "read-only" in wire.call("eval_ro", HALF_DONE, 1, "k")
    assert wire.call("eval", "return {ok = 'a\\r\\n+b'}", 0) == "+a  +b"
    queued = [["multi"], ["set", "a", 1], ["eval", HALF_DONE + "error('no')", 1, "a"], ["exec"]]
    assert wire.pipeline([*queued, ["get", "a"]])[-1] == b"1"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"POST / HTTP/1.1\r\nHost: x\r\n\r\nSET k v\r\n", "no HTTP"),
        (b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$999999999999\r\n", "invalid length"),
        (b"*1\r\n" * 100_000, "expected '$'"),
    ],
    ids=["browser", "announced", "nested"],
)
def test_what_is_refused_ends_the_connection(sent: bytes, cause: str, cluster: Cluster) -> None:
    wire = Wire(cluster.nodes[0].redis_address)
    wire.socket.sendall(b"PING\r\n" + sent)
    assert wire.reply() == "+PONG"
    assert cause in wire.reply()
    assert wire.input.read() == b""
    assert cluster.nodes[0].redis().dbsize() == 0


def test_a_large_argument_fails_only_its_own_command(cluster: Cluster) -> None:
    wire = Wire(cluster.nodes[0].redis_address)
    large = ["set", "k", bytes(5 << 20)]
    first, refusal, second = wire.pipeline([["incr", "n"], large, ["incr", "n"]])
    assert (first, second) == (":1", ":2") and "at most 4194304 bytes" in refusal
    assert wire.pipeline([["multi"], ["incr", "n"], large, ["exec"]])[-1].startswith("-EXECABORT")
    wire.socket.sendall(encode(large)[:100])
    assert "at most 4194304 bytes" in wire.reply()


def test_slow_readers_are_held_back_and_shut_nobody_out(cluster: Cluster) -> None:
    client = cluster.nodes[0].redis()
    value = bytes(1 << 20)
    client.set("k", value)
    readers = [Wire(cluster.nodes[0].redis_address) for _ in range(6)]
    for number, reader in enumerate(readers):
        reader.socket.sendall(encode(["get", "k"]) * 50 + encode(["incr", number]))
    # Their replies are more than the budget, so those that are read last have had to wait.
    for reader in readers:
        assert client.get("k") == value and client.set("other", value)
        assert [reader.reply() == value for _ in range(50)] == [True] * 50
        assert reader.reply() == ":1"


def test_the_door_stays_on_loopback_without_a_secret(tmp_path: Path) -> None:
    flags = ["--listen", "127.0.0.1:0", "--http", "off", "--redis", "0.0.0.0:0"]
    command = [BINARIES / "kruhd", "--data-dir", tmp_path, *flags]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 2 and "--redis 0.0.0.0:0 can be reached" in ran.stderr


def test_a_token_has_its_role_until_it_is_revoked(
    start_cluster: Callable[..., Cluster], secret_flag: str, tmp_path: Path
) -> None:
    node = start_cluster(1, secret_flag).nodes[0]
    reader, writer = (
        node.kruh("token", "create", "--role", role).strip() for role in ["read", "write"]
    )
    wire = Wire(node.redis_address)
    for command in [["ping"], ["get", "k"], ["hello", 3], ["eval", "return 1", 0], ["info"]]:
        assert wire.pipeline([command] * 2)[1].startswith("-NOAUTH")
    for wrong in ["guess", (tmp_path / "secret").read_text().strip()]:
        assert wire.call("auth", wrong).startswith("-WRONGPASS")
    assert wire.pipeline([["auth", writer], ["set", "k", bytes(100_000)]]) == ["+OK", "+OK"]
    assert wire.pipeline([["reset"], ["get", "k"]])[1].startswith("-NOAUTH")

    wire.call("hello", 3, "auth", "default", reader)
    writes = [
        ["set", "k", 1],
        ["incr", "n"],
        ["del", "k"],
        ["flushall"],
        ["script", "flush"],
        ["eval", HALF_DONE, 1, "k"],
    ]
    *refused, length = wire.pipeline([*writes[:3] * 3, *writes, ["strlen", "k"]])
    assert ({reply.split()[0] for reply in refused}, length) == ({"-NOPERM"}, ":100000")
    assert wire.call("eval_ro", "return redis.call('exists', KEYS[1])", 1, "k") == ":1"
    for token in node.json("token", "list"):
        node.kruh("token", "revoke", token["id"])
    for command in [["get", "k"], ["scan", 0], ["eval_ro", "return 1", 0]]:
        assert "revoked" in wire.call(*command)


def test_strangers_that_read_no_reply_take_no_memory_from_others(
    start_cluster: Callable[..., Cluster], secret_flag: str
) -> None:
    node = start_cluster(1, secret_flag).nodes[0]
    token = node.kruh("token", "create", "--role", "write").strip()
    strangers = [Wire(node.redis_address) for _ in range(5)]
    for stranger in strangers:
        # The node stops reading once the sockets are full of its replies.
        stranger.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            while True:
                stranger.socket.sendall(b"a\n" * 10_000)
    assert node.redis(password=token).set("k", bytes(3 << 20))


def test_tls(start_cluster: Callable[..., Cluster], tls_flags: list[str], tmp_path: Path) -> None:
    node = start_cluster(1, *tls_flags).nodes[0]
    client = node.redis(ssl=True, ssl_ca_certs=tmp_path / "cert", ssl_check_hostname=False)
    assert client.set("k", bytes(3 << 20))
    assert client.get("k") == bytes(3 << 20)
    with pytest.raises(redis.RedisError):
        node.redis().ping()


def test_no_client_repeats_an_increment_in_doubt(start_cluster: Callable[..., Cluster]) -> None:
    cluster = start_cluster(2, "--redis-timeout=2500ms")
    keeper = cluster.nodes[0].json("locate", "n")[0]["keeper"]
    keeper, other = sorted(cluster.nodes, key=lambda node: node.address != keeper)
    host, port = keeper.redis_address.split(":")
    # With its defaults, this client sends a command again after a timeout or a broken connection.
    client = redis.Redis(host, int(port))
    codes: list[str] = []
    # Until the silence is noticed, a write is stamped. After that it is refused.
    while not {"UNKNOWN", "UNAVAILABLE"} <= set(codes):
        assert len(codes) < 20, codes
        cluster.settle()
        other.freeze()
        for _ in range(2):
            with pytest.raises(redis.ResponseError) as failed:
                client.incr("n")
            codes.append(str(failed.value).split()[0])
        other.process.send_signal(signal.SIGCONT)
    assert int(keeper.kruh("add", "n", "0", "--id", "last")) <= codes.count("UNKNOWN")
