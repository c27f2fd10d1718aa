"""Follows a table's changes through the failures of nodes."""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ._errors import Unavailable, from_json
from ._records import Record, Version, key_from, record_from
from ._transport import Request, Transport

_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Deleted:
    """A key is gone. It has no version if that happened while the watch was changing nodes."""

    key: str
    version: Version | None


@dataclass(frozen=True)
class CaughtUp:
    """All the records that were there at the start of the watch have been given."""


Event = Record | Deleted | CaughtUp


def watch(transport: Transport, request: Request) -> Generator[Event, None, None]:
    """A new stream starts over, so this remembers each key's version and gives only the news."""
    known: dict[str, Version] = {}
    has_caught_up = False
    give_up: float | None = None
    while True:
        unseen = set(known)
        try:
            with closing(transport.lines(request)) as lines:
                for name, fields in _events(lines):
                    if name == "put":
                        record = record_from(fields)
                        unseen.discard(record.key)
                        if known.get(record.key) != record.version:
                            known[record.key] = record.version
                            yield record
                    elif name == "delete":
                        key = key_from(fields)
                        unseen.discard(key)
                        if known.pop(key, None):
                            yield Deleted(key, Version.parse(fields["version"]))
                    elif name == "caught_up":
                        give_up = None
                        for key in sorted(unseen):
                            del known[key]
                            yield Deleted(key, None)
                        if not has_caught_up:
                            has_caught_up = True
                            yield CaughtUp()
        except Unavailable:
            give_up = give_up or time.monotonic() + transport.timeout
            if time.monotonic() >= give_up:
                raise
        time.sleep(_PAUSE_SECONDS)


def _events(lines: Iterator[bytes]) -> Iterator[tuple[str, Any]]:
    name = ""
    for line in lines:
        if line.startswith(b"event: "):
            name = line.removeprefix(b"event: ").decode()
        elif line.startswith(b"data: "):
            fields = json.loads(line.removeprefix(b"data: "))
            if name == "error":
                raise from_json(fields["error"])
            yield name, fields
