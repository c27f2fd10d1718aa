"""The package when nodes die, freeze or lose their answers."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from daemons import TIMEOUT, Cluster, own_loopback

import kruh


@pytest.fixture
def forgetful(cluster: Cluster) -> Iterator[str]:
    """The address of a proxy that passes each POST on to a node, and drops the answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            url = f"http://{cluster.nodes[0].http}{self.path}"
            headers = dict(self.headers)
            httpx.post(url, content=body, headers=headers, timeout=TIMEOUT, trust_env=False)

    with HTTPServer((own_loopback(), 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield "{}:{}".format(*server.server_address)
        server.shutdown()


def test_a_write_whose_answer_is_lost_takes_effect_once(cluster: Cluster, forgetful: str) -> None:
    def client(**options: bool) -> kruh.Client:
        return kruh.Client([forgetful, cluster.nodes[1].http], timeout=TIMEOUT, **options)

    assert client().table().add("n") == 1
    with pytest.raises(kruh.OutcomeUnknown):
        client(idempotent_writes=False).table().add("n")
    with pytest.raises(kruh.OutcomeUnknown):
        client().execute("INSERT INTO t (_key, n) VALUES ('k', 1) ON CONFLICT DO UPDATE SET n = 2")
    assert client().table().get("n").text == "2"
    assert list(client().query("SELECT n FROM t")) == [{"n": 1}]


def test_an_unknown_outcome_has_the_key_that_settles_it(db: kruh.Client, forgetful: str) -> None:
    with pytest.raises(kruh.OutcomeUnknown) as unknown:
        kruh.Client(forgetful, timeout=2).table().add("n")
    assert db.table().add("n", idempotency_key=unknown.value.idempotency_key) == 1


def test_a_write_that_reaches_no_node_is_unavailable() -> None:
    with socket.socket() as unheard:
        unheard.bind((own_loopback(), 0))
        db = kruh.Client("{}:{}".format(*unheard.getsockname()), timeout=0.3)
        for request in [lambda: db.table().add("n"), lambda: next(db.table().watch())]:
            with pytest.raises(kruh.Unavailable, match="refused"):
                request()


def test_adds_are_exact_while_nodes_are_killed(start_cluster: Callable[..., Cluster]) -> None:
    cluster = start_cluster(3)
    table = kruh.Client([node.http for node in cluster.nodes], timeout=TIMEOUT).table()

    def kill_each() -> None:
        for node in cluster.nodes:
            node.kill()
            node.start()
            cluster.settle()

    sums = [table.add("n")]
    killer = threading.Thread(target=kill_each)
    killer.start()
    while killer.is_alive():
        sums.append(table.add("n"))
    assert sums == list(range(1, len(sums) + 1))


def test_a_frozen_node_is_left(start_cluster: Callable[..., Cluster]) -> None:
    cluster = start_cluster(3)
    addresses = [node.http for node in cluster.nodes]
    cluster.nodes[0].freeze()
    cluster.nodes[1].kruh("put", "n", "0", "--id", "first")
    assert kruh.Client(addresses, timeout=15).table().add("n") == 1
    rows = kruh.Client(addresses, timeout=15).query("SELECT _value FROM default")
    assert list(rows) == [{"_value": 1}]


def test_a_watch_tells_what_changed_while_its_node_was_down(
    start_cluster: Callable[..., Cluster],
) -> None:
    cluster = start_cluster(3)
    table = kruh.Client([node.http for node in cluster.nodes], timeout=TIMEOUT).table()
    table.put_many({"same": "1", "changed": "1", "gone": "1"})
    with closing(table.watch()) as events:
        assert [type(next(events)) for _ in range(4)] == [kruh.Record] * 3 + [kruh.CaughtUp]
        cluster.nodes[0].kill()
        version = table.put("changed", "2")
        table.delete("gone")
        assert next(events) == kruh.Record("changed", b"2", version)
        assert next(events) == kruh.Deleted("gone", None)
        table.put("last", "1")
        assert next(events).key == "last"


def test_a_range_that_breaks_off_does_not_pass_for_whole(
    start_cluster: Callable[..., Cluster],
) -> None:
    node = start_cluster(1).nodes[0]
    table = kruh.Client(node.http, timeout=TIMEOUT).table()
    table.put_many((n, "v" * (1 << 20)) for n in range(60))
    records = table.range()
    next(records)
    node.kill()
    with pytest.raises(kruh.Unavailable, match="broke off"):
        list(records)
