"""Steps on any keys and tables, of which all take effect or none."""

import uuid
from typing import Any, Self

from ._records import (
    Added,
    Duration,
    Key,
    Record,
    Version,
    as_field,
    duration_text,
    key_bytes,
    record_from,
    to_json,
    value_bytes,
)
from ._transport import Request, Transport


class Transaction:
    """Steps that run in order when they are committed, each seeing the earlier ones.

    A step takes at most one condition: `if_version`, `if_absent` or `if_present`.
    """

    def __init__(self, transport: Transport, makes_idempotency_keys: bool) -> None:
        self._transport = transport
        self._makes_idempotency_keys = makes_idempotency_keys
        self._steps: list[dict[str, Any]] = []

    def get(self, table: str, key: Key) -> Self:
        """Its result is the `Record`, or `None`."""
        return self._step("get", table, key, {})

    def check(
        self,
        table: str,
        key: Key,
        *,
        if_version: Version | None = None,
        if_absent: bool = False,
        if_present: bool = False,
    ) -> Self:
        """Only tests its condition."""
        return self._step("check", table, key, _condition(if_version, if_absent, if_present))

    def put(
        self,
        table: str,
        key: Key,
        value: Any,
        *,
        ttl: Duration | None = None,
        if_version: Version | None = None,
        if_absent: bool = False,
        if_present: bool = False,
    ) -> Self:
        """Its result is the new `Version`."""
        fields = as_field("value", value_bytes(value)) | ttl_field(ttl)
        return self._step("put", table, key, fields | _condition(if_version, if_absent, if_present))

    def delete(
        self, table: str, key: Key, *, if_version: Version | None = None, if_present: bool = False
    ) -> Self:
        return self._step("delete", table, key, _condition(if_version, False, if_present))

    def add(
        self,
        table: str,
        key: Key,
        by: float,
        *,
        field: str | None = None,
        min: float | None = None,
        max: float | None = None,
        ttl: Duration | None = None,
    ) -> Self:
        """Its result is `Added`. A sum beyond `min` or `max` fails as a condition."""
        given = {"by": by, "field": field, "min": min, "max": max}
        fields = {name: value for name, value in given.items() if value is not None}
        return self._step("add", table, key, {**fields, **ttl_field(ttl)})

    def expire(self, table: str, key: Key, ttl: Duration | None) -> Self:
        """Sets or clears the expiry. Its result is the new `Version`, or `None` without a value."""
        return self._step("expire", table, key, ttl_field(ttl))

    def commit(self, *, idempotency_key: str | None = None) -> list[Any]:
        """Runs the steps, and gives a result for each."""
        writes = any(step["op"] not in ("get", "check") for step in self._steps)
        if idempotency_key is None and writes and self._makes_idempotency_keys:
            idempotency_key = uuid.uuid4().hex
        if not isinstance(idempotency_key, str | None):
            raise TypeError("an idempotency key is a str")
        body = to_json({"steps": self._steps})
        request = Request(
            "POST", "/v1/txn", body=body, writes=writes, idempotency_key=idempotency_key
        )
        return [_result_from(fields) for fields in self._transport.json(request)["results"]]

    def _step(self, op: str, table: str, key: Key, fields: dict[str, Any]) -> Self:
        self._steps.append({"op": op, "table": table, **as_field("key", key_bytes(key)), **fields})
        return self


def ttl_field(ttl: Duration | None) -> dict[str, str]:
    return {} if ttl is None else {"ttl": duration_text(ttl)}


def _condition(if_version: Version | None, if_absent: bool, if_present: bool) -> dict[str, Any]:
    version = None if if_version is None else str(if_version)
    given = {"if_version": version, "if_absent": if_absent, "if_present": if_present}
    return {name: value for name, value in given.items() if value not in (None, False)}


def _result_from(fields: dict[str, Any] | None) -> Record | Added | Version | None:
    if fields is None or "version" not in fields:
        return None
    if "value" in fields or "value_base64" in fields:
        return record_from(fields)
    version = Version.parse(fields["version"])
    return Added(fields["number"], version) if "number" in fields else version
