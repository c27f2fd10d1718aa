"""Keys, values and records, and their JSON."""

import base64
import json
import math
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple, Self, SupportsIndex

from ._errors import Invalid

Key = str | bytes | SupportsIndex
Duration = float | timedelta


class Version(NamedTuple):
    """The timestamp of a write. A key's versions only grow, and compare as they should."""

    generation: int
    round: int
    counter: int

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return f"{self.generation}.{self.round}.{self.counter}"


@dataclass(frozen=True)
class Record:
    """A key with its value. A key that is not UTF-8 has surrogates, as Python's file names do."""

    key: str
    value: bytes
    version: Version
    expires: datetime | None = None
    score: float | None = None
    """In the answer to `top_k`."""
    cursor: str | None = None
    """In a range by a column: where the next page starts."""

    @property
    def text(self) -> str:
        return self.value.decode()

    def json(self) -> Any:
        return json.loads(self.value)


@dataclass(frozen=True)
class Added:
    """The sum after an add, and the version that has it."""

    number: Any
    """An `int`, unless a fraction has been added."""
    version: Version


def record_from(fields: dict[str, Any]) -> Record:
    expires = fields.get("expires")
    return Record(
        key=key_from(fields),
        value=_bytes_from(fields, "value"),
        version=Version.parse(fields["version"]),
        expires=datetime.fromisoformat(expires) if expires else None,
        score=fields.get("score"),
        cursor=fields.get("cursor"),
    )


def key_from(fields: dict[str, Any]) -> str:
    return _bytes_from(fields, "key").decode(errors="surrogateescape")


def _bytes_from(fields: dict[str, Any], name: str) -> bytes:
    text: str | None = fields.get(name)
    return base64.b64decode(fields[f"{name}_base64"]) if text is None else text.encode()


def key_bytes(key: Key) -> bytes:
    if isinstance(key, bool) or not isinstance(key, str | bytes | SupportsIndex):
        raise TypeError(f"a key is a str, bytes or an int, and not {type(key).__name__}")
    return value_bytes(key)


def value_bytes(value: Any) -> bytes:
    """Bytes and text are stored as they are, and anything else as JSON."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return to_json(value)


def as_field(name: str, content: bytes) -> dict[str, str]:
    try:
        return {name: content.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(content).decode()}


def to_json(value: Any) -> bytes:
    text = json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    # A lone surrogate becomes its escape in JSON.
    return text.encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    """The value in JSON's own types. Pandas marks what is missing by NaN, `NaT` or `NA`."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {name: _plain(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if isinstance(value, date):
        return value.isoformat()
    # NumPy's numbers and arrays have this.
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise TypeError(f"{type(value).__name__} has no form in JSON; convert it to text or a number")


def seconds(duration: Duration) -> float:
    number = duration.total_seconds() if isinstance(duration, timedelta) else float(duration)
    if not 0 < number < math.inf:
        raise Invalid(f"a time is a number of seconds above 0, and not {duration!r}")
    return number


def duration_text(duration: Duration) -> str:
    return f"{round(seconds(duration) * 1000)}ms"
