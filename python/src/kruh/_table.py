"""One table's records."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from ._errors import Error, Invalid
from ._records import (
    Added,
    Duration,
    Key,
    Record,
    Version,
    as_field,
    key_bytes,
    record_from,
    to_json,
    value_bytes,
)
from ._transaction import Transaction, ttl_field
from ._transport import Request, Transport
from ._watch import Event, watch

if TYPE_CHECKING:
    import pandas

# A batch is closed at either of these, so with a largest value it is still within a node's limits.
_BATCH_RECORDS = 4096
_BATCH_BYTES = 1 << 20
# A node stops a query after this long.
QUERY_SECONDS = 600.0
# A node speaks more often than this in a watch.
_WATCH_SILENCE_SECONDS = 10.0


class Table:
    """A table, which need not exist yet.

    A value is bytes, text, or anything that JSON can hold. A `dict` is a row, whose fields queries
    see as columns. Times are seconds or a `timedelta`.
    """

    def __init__(
        self, name: str, transport: Transport, transaction: Callable[[], Transaction]
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise Invalid("a table's name is 1 to 64 letters, digits, '_' or '-'")
        self.name = name
        self._path = f"/v1/tables/{name}"
        self._transport = transport
        self._transaction = transaction

    def get(self, key: Key) -> Record | None:
        return cast(Record | None, self._transaction().get(self.name, key).commit()[0])

    def put(
        self,
        key: Key,
        value: Any,
        *,
        ttl: Duration | None = None,
        if_version: Version | None = None,
        if_absent: bool = False,
        if_present: bool = False,
        idempotency_key: str | None = None,
    ) -> Version:
        step = self._transaction().put(
            self.name,
            key,
            value,
            ttl=ttl,
            if_version=if_version,
            if_absent=if_absent,
            if_present=if_present,
        )
        return cast(Version, step.commit(idempotency_key=idempotency_key)[0])

    def delete(
        self,
        key: Key,
        *,
        if_version: Version | None = None,
        if_present: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        step = self._transaction().delete(
            self.name, key, if_version=if_version, if_present=if_present
        )
        step.commit(idempotency_key=idempotency_key)

    def add(
        self,
        key: Key,
        by: float = 1,
        *,
        field: str | None = None,
        min: float | None = None,
        max: float | None = None,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> Any:
        """Adds to the value or to one of its fields. The sum of integers is an exact `int`."""
        step = self._transaction().add(self.name, key, by, field=field, min=min, max=max, ttl=ttl)
        return cast(Added, step.commit(idempotency_key=idempotency_key)[0]).number

    def expire(
        self, key: Key, ttl: Duration | None, *, idempotency_key: str | None = None
    ) -> Version | None:
        """Sets the expiry, or with `None` clears it. Gives `None` if the key has no value."""
        step = self._transaction().expire(self.name, key, ttl)
        return cast(Version | None, step.commit(idempotency_key=idempotency_key)[0])

    def put_many(
        self,
        records: "Mapping[Any, Any] | Iterable[tuple[Key, Any]] | pandas.DataFrame",
        *,
        ttl: Duration | None = None,
    ) -> int:
        """Writes the records in batches, and tells how many. The whole is not atomic.

        A data frame's index gives the keys. An error has in `written` how many came before it.
        """
        written = 0
        for batch in _batches(_pairs(records), ttl):
            body = to_json({"records": batch})
            try:
                self._transport.json(Request("POST", f"{self._path}/keys", body=body, writes=True))
            except Error as error:
                if written > 0:
                    error.written = written
                    rest = "the others were to follow, counted from 0 again"
                    error.args = (f"{written} records are written, and {rest}: {error}",)
                raise
            written += len(batch)
        return written

    def range(
        self,
        start: Key | float | None = None,
        end: Key | float | None = None,
        *,
        prefix: Key | None = None,
        by: str | None = None,
        where: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
        after: Key | None = None,
        cursor: str | None = None,
    ) -> Generator[Record, None, None]:
        """Records of one snapshot from `start` to `end`, both included.

        They come in the order of their keys, and go on `after` one. Or they come `by` a column, and
        go on from a record's `cursor`; bounds are then numbers or text as they are given.
        """
        given = {"from": start, "to": end, "prefix": prefix, "after": after, "limit": limit}
        bounds = {name: value_bytes(value) for name, value in given.items() if value is not None}
        is_text = by is not None and any(isinstance(bound, str | bytes) for bound in (start, end))
        options = {"by": by, "where": where, "cursor": cursor}
        flags = {"reverse": _flag(reverse), "text": _flag(is_text)}
        return self._records("keys", {**bounds, **options, **flags})

    def top_k(
        self, k: int, by: str = "_value", *, where: str | None = None, ascending: bool = False
    ) -> list[Record]:
        """The records with the highest scores, or with `ascending` the lowest."""
        parameters = {"k": str(k), "by": by, "where": where, "asc": _flag(ascending)}
        return list(self._records("topk", parameters))

    def watch(self, prefix: Key = "") -> Generator[Event, None, None]:
        """Gives the current records, then `CaughtUp`, and then each change until it is closed.

        A change is a `Record` or `Deleted`. A value that was overwritten may be skipped, but never
        a key's last state.
        """
        parameters = {"prefix": key_bytes(prefix)}
        silence = self._transport.timeout + _WATCH_SILENCE_SECONDS
        request = Request("GET", f"{self._path}/watch", parameters, work_seconds=silence)
        return watch(self._transport, request)

    def _records(
        self, route: str, parameters: Mapping[str, str | bytes | None]
    ) -> Generator[Record, None, None]:
        request = Request("GET", f"{self._path}/{route}", parameters, work_seconds=QUERY_SECONDS)
        for fields in self._transport.json_lines(request):
            yield record_from(fields)


def _flag(is_set: bool) -> str | None:
    return "true" if is_set else None


def _pairs(records: Any) -> Iterable[tuple[Key, Any]]:
    if hasattr(records, "itertuples"):
        columns = list(records.columns)
        rows = records.itertuples(name=None)
        return ((key, dict(zip(columns, row, strict=True))) for key, *row in rows)
    return cast(Iterable[Any], records.items() if hasattr(records, "items") else records)


def _batches(
    records: Iterable[tuple[Key, Any]], ttl: Duration | None
) -> Iterator[list[dict[str, str]]]:
    batch: list[dict[str, str]] = []
    size = 0
    for given_key, given_value in records:
        key, value = key_bytes(given_key), value_bytes(given_value)
        batch.append(as_field("key", key) | as_field("value", value) | ttl_field(ttl))
        size += len(key) + len(value)
        if len(batch) >= _BATCH_RECORDS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
