"""The package against a healthy cluster."""

import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pandas
import pytest
from daemons import TIMEOUT, Cluster, eventually

import kruh


def test_any_key_and_value_comes_back(db: kruh.Client) -> None:
    table = db.table("t")
    keys = [".", "..", "a/b?c=%2F&d+e f", "line\u2028\x85\n", "žába", "\udcff\0"]
    for key in keys:
        version = table.put(key, key)
        assert table.get(key) == kruh.Record(key, key.encode(errors="surrogateescape"), version)
        assert [record.key for record in table.range(key, key)] == [key]
    assert table.get(b"\xff\0").key == "\udcff\0"
    for value, stored in [("", b""), (None, b"null"), (2**70, b"1180591620717411303424")]:
        table.put(7, value)
        assert table.get("7").value == stored
    table.put("row", {"day": date(2024, 2, 29), "tags": ["a"]})
    assert table.get("row").json() == {"day": "2024-02-29", "tags": ["a"]}
    table.delete("row")
    assert table.get("row") is None


def test_each_outcome_has_its_exception(db: kruh.Client) -> None:
    table = db.table("t")
    first = table.put("k", "a", if_absent=True)
    assert table.put("k", "b", if_version=first) > first
    for refused in [
        lambda: table.put("k", "c", if_version=first),
        lambda: table.put("k", "c", if_absent=True),
        lambda: table.delete("none", if_present=True),
        lambda: table.add("n", -1, min=0),
    ]:
        with pytest.raises(kruh.ConditionFailed):
            refused()
    for refused, cause in [
        (lambda: table.put("", "v"), "a key has 1 to"),
        (lambda: table.put("k", bytes(5 << 20)), "at most 4 MiB"),
        (lambda: table.put("k", "c", ttl=0), "seconds above 0"),
        (lambda: table.put("k", "c", idempotency_key="a\nb"), "cannot be sent"),
        (lambda: table.add("k"), "not a number"),
        (lambda: db.table("../x"), "a table's name"),
        (lambda: db.query("SELECT * FROM tt"), "tt"),
        (lambda: db.query("DELETE FROM t"), "needs `execute`"),
    ]:
        with pytest.raises(kruh.Invalid, match=cause):
            refused()
    assert table.get("k").text == "b"


def test_a_transaction_takes_effect_whole_or_names_its_step(db: kruh.Client) -> None:
    steps = db.transaction().put("a", "k", {"n": 1}).add("a", "k", 2, field="n").get("a", "k")
    put, added, record, absent = steps.get("b", "k").commit()
    assert (added.number, record.json(), absent) == (3, {"n": 3}, None)
    assert put < added.version == record.version
    with pytest.raises(kruh.ConditionFailed) as failed:
        db.transaction().delete("a", "k").check("b", "k", if_present=True).commit()
    assert failed.value.step == 1
    assert db.table("a").get("k") == record


def test_adds_from_threads_are_exact_and_a_repeat_has_no_effect(db: kruh.Client) -> None:
    table = db.table("t")
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(table.add, ["n"] * 100)) == list(range(1, 101))
    assert [table.add("n", 2**64, idempotency_key="právě jednou") for _ in "ab"] == [
        2**64 + 100
    ] * 2


def test_keys_expire(db: kruh.Client) -> None:
    table = db.table("t")
    table.put("k", "v", ttl=timedelta(hours=1))
    assert timedelta(minutes=50) < table.get("k").expires - datetime.now(UTC) <= timedelta(hours=1)
    assert table.expire("k", None) == table.get("k").version
    assert table.get("k").expires is None
    table.expire("k", 0.05)
    eventually("the key is gone", lambda: table.get("k") is None)
    assert table.expire("k", 1) is None


def test_bulk_writes_ranges_and_top_k(db: kruh.Client) -> None:
    table = db.table("t")
    assert table.put_many((f"k{n:05}", {"n": n, "code": str(n)}) for n in range(10_000)) == 10_000
    assert sum(1 for _ in table.range()) == 10_000
    last = table.range(prefix="k000", reverse=True, limit=1, after="k00050")
    assert [record.key for record in last] == ["k00049"]
    page = list(table.range(0, 11, by="n", where="n % 2 = 0", limit=4))
    rest = table.range(0, 11, by="n", where="n % 2 = 0", cursor=page[-1].cursor)
    assert [record.json()["n"] for record in [*page, *rest]] == [0, 2, 4, 6, 8, 10]
    assert [record.json()["n"] for record in table.range("999", "9990", by="code")] == [999, 9990]
    assert [record.score for record in table.top_k(2, "n")] == [9999, 9998]
    assert [best.key for best in table.top_k(1, "n", where="n > 5", ascending=True)] == ["k00006"]

    assert table.put_many({n: bytes(4 << 20) for n in range(6)}, ttl=60) == 6
    assert table.get(5).expires is not None
    with pytest.raises(kruh.Invalid, match="4096 records are written") as refused:
        table.put_many([*((n, "v") for n in range(4096)), ("", "v")])
    assert refused.value.written == 4096


def test_a_frame_goes_in_as_json_with_nulls_for_what_it_lacks(db: kruh.Client) -> None:
    columns = {
        "n": pandas.array([2**53 + 1, None]),
        "x": [0.5, float("nan")],
        "day": pandas.to_datetime(["2024-02-29", None]),
    }
    assert db.table().put_many(pandas.DataFrame(columns, index=[7, 8])) == 2
    assert [(record.key, record.text) for record in db.table().range()] == [
        ("7", '{"n":9007199254740993,"x":0.5,"day":"2024-02-29T00:00:00"}'),
        ("8", '{"n":null,"x":null,"day":null}'),
    ]


def test_sql_takes_parameters_and_gives_rows_and_frames(db: kruh.Client) -> None:
    odd = "'; DELETE FROM t; --\u2028"
    insert = "INSERT INTO t (_key, name, n, error) VALUES ('a', ?, ?, ?), ('b', 'x', NULL, NULL)"
    problem = {"code": "unavailable", "message": "a row, and no failure"}
    assert db.execute(insert, [odd, 2**53 + 1, problem]) == [{"rows": 2}]
    rows = db.query("SELECT error FROM t WHERE name = :name", {"name": odd})
    assert list(rows) == [{"error": problem}]

    frame = db.query("SELECT _key, n FROM t ORDER BY _key").to_pandas()
    assert (frame["n"][0], frame["n"].isna().tolist()) == (2**53 + 1, [False, True])
    empty = db.query("SELECT name, n FROM t WHERE n < 0").to_pandas()
    assert (list(empty.columns), len(empty)) == (["name", "n"], 0)

    assert db.execute("DELETE FROM t WHERE n IS NULL RETURNING name") == [{"name": "x"}]
    db.table("bytes").put("k", b"\xff")
    assert list(db.query("SELECT _value FROM bytes")) == [{"_value": "\udcff"}]
    with pytest.warns(kruh.QueryWarning, match="colour") as warned:
        assert list(db.query("SELECT colour FROM t")) == [{"colour": None}]
    assert warned[0].filename == __file__
    with pytest.raises(TypeError):
        db.query("SELECT ?", "a")


def test_a_watch_gives_the_records_and_then_the_changes(db: kruh.Client) -> None:
    table = db.table("t")
    table.put_many({"a/1": "old", "b/1": "other"})
    with closing(table.watch("a/")) as events:
        assert (next(events).text, next(events)) == ("old", kruh.CaughtUp())
        version = table.put("a/2", b"\xff")
        assert next(events) == kruh.Record("a/2", b"\xff", version)
        table.delete("a/2")
        deleted = next(events)
        assert (type(deleted), deleted.key, deleted.version > version) == (
            kruh.Deleted,
            "a/2",
            True,
        )


def test_tokens_and_tls(
    start_cluster: Callable[..., Cluster], secret_flag: str, tls_flags: list[str], tmp_path: Path
) -> None:
    node = start_cluster(1, secret_flag, *tls_flags).nodes[0]
    tls = ssl.create_default_context(cafile=tmp_path / "cert")
    tls.check_hostname = False
    reader = node.kruh("token", "create", "--role", "read")
    with kruh.Client(node.http, token=reader, tls=tls, timeout=TIMEOUT) as db:
        assert db.table().get("k") is None
        with pytest.raises(kruh.NotAllowed, match="role"):
            db.table().put("k", "v")
    with kruh.Client(node.http, tls=tls, timeout=TIMEOUT) as db, pytest.raises(kruh.NotAllowed):
        db.table().get("k")
    with (
        kruh.Client(f"https://{node.http}", token=reader, timeout=1) as db,
        pytest.raises(kruh.Unavailable, match="certificate"),
    ):
        db.table().put("k", "v")
