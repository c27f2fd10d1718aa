"""Takes a request to some node that serves it, and never repeats a write that may have happened."""

import json
import ssl
import sys
import time
import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlencode

import httpx

from ._errors import Error, Invalid, OutcomeUnknown, QueryWarning, Unavailable, from_json
from ._records import duration_text

# A request that may be repeated gives each node this part of its time, so that it can try others.
_ATTEMPT_SHARE = 1 / 3
# A node may take this much longer to answer than it was given.
_GRACE_SECONDS = 1.0
# A node that has been silent for longer may be frozen.
_FRESH_SECONDS = 1.0
_MIN_PAUSE_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 0.5


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    parameters: Mapping[str, str | bytes | None] = field(default_factory=dict)
    body: bytes | None = None
    writes: bool = False
    idempotency_key: str | None = None
    work_seconds: float | None = None
    """How long a node may be silent while it works, if that is not bounded by the timeout."""

    @property
    def is_repeatable(self) -> bool:
        return not self.writes or self.idempotency_key is not None


class _Lost(Exception):
    """A request may have arrived, and its answer has not."""


class Transport:
    def __init__(
        self, nodes: Sequence[str], token: str | None, timeout: float, tls: ssl.SSLContext | None
    ) -> None:
        if not nodes:
            raise Invalid("a client needs at least one node")
        scheme = "https" if tls else "http"
        self._nodes = [
            node.rstrip("/") if "://" in node else f"{scheme}://{node}" for node in nodes
        ]
        self.timeout = timeout
        self._current = 0
        self._heard_at: dict[str, float] = {}
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            verify=tls or True,
            # A proxy for the web is seldom the way to a database, and would see the token.
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
        )

    def close(self) -> None:
        self._http.close()

    def json(self, request: Request) -> Any:
        return self._send(request, is_streamed=False).json()

    def lines(self, request: Request) -> Generator[bytes, None, None]:
        """The lines of an answer. The request is sent when the first is asked for."""
        response = self._send(request, is_streamed=not request.writes)
        try:
            for warning in response.headers.get_list("Kruh-Warning"):
                warnings.warn(unquote(warning), QueryWarning, stacklevel=_callers_level())
            # `iter_lines` would also cut at Unicode's separators, which JSON does not escape.
            begun = bytearray()
            for chunk in response.iter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    yield bytes(begun + end)
                    begun.clear()
                begun += rest
        except httpx.TransportError as cause:
            raise Unavailable(f"the answer broke off: {cause}") from cause
        finally:
            response.close()

    def json_lines(self, request: Request) -> Generator[Any, None, None]:
        """The same as JSON. No record or row may be an object with the field `error`."""
        for line in self.lines(request):
            item = json.loads(line)
            if isinstance(item, dict) and "error" in item:
                raise from_json(item["error"])
            yield item

    def _send(self, request: Request, is_streamed: bool) -> httpx.Response:
        deadline = time.monotonic() + self.timeout
        pause = _MIN_PAUSE_SECONDS
        in_doubt: Error | None = None
        tries = 0
        while True:
            place = self._current
            node = self._nodes[place]
            failure: Error
            try:
                return self._try_node(node, request, deadline - time.monotonic(), is_streamed)
            except _Lost as lost:
                failure = Unavailable(f"{node}: {lost}")
                if request.writes:
                    in_doubt = OutcomeUnknown(f"the write may have taken effect: {failure}")
            except OutcomeUnknown as unknown:
                failure = in_doubt = unknown
            except Unavailable as unavailable:
                failure = unavailable
            except Error as refusal:
                # Only a step's failure is an answer that the first try would have had too.
                if in_doubt is None or refusal.step is not None:
                    raise
                raise _with_key(in_doubt, request) from refusal
            self._heard_at.pop(node, None)
            self._current = (place + 1) % len(self._nodes)
            tries += 1
            if tries % len(self._nodes) == 0 and (in_doubt is None or request.is_repeatable):
                time.sleep(pause)
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            if time.monotonic() >= deadline or (in_doubt and not request.is_repeatable):
                raise _with_key(in_doubt, request) if in_doubt else failure

    def _try_node(
        self, node: str, request: Request, seconds_left: float, is_streamed: bool
    ) -> httpx.Response:
        seconds_left = max(seconds_left, _MIN_PAUSE_SECONDS)
        attempt_seconds = min(seconds_left, self.timeout * _ATTEMPT_SHARE)
        # These cannot leave a frozen node half-way, so they go only to one that has just answered.
        is_long = request.work_seconds is not None or not request.is_repeatable
        heard_at = self._heard_at.get(node)
        if heard_at is None or (is_long and time.monotonic() > heard_at + _FRESH_SECONDS):
            try:
                self._http.get(f"{node}/healthz", timeout=attempt_seconds)
            except httpx.RemoteProtocolError as cause:
                advice = "is that the node's HTTP port, and does it need `tls`?"
                raise Unavailable(f"{node}: {cause}; {advice}") from cause
            except httpx.TransportError as cause:
                raise Unavailable(f"{node}: {cause}") from cause

        node_seconds = seconds_left if is_long else attempt_seconds
        parameters = {
            name: value for name, value in request.parameters.items() if value is not None
        }
        query = urlencode({**parameters, "timeout": duration_text(node_seconds)}, quote_via=quote)
        headers = {b"Content-Type": b"application/json"} if request.body else {}
        if request.idempotency_key is not None:
            headers[b"Idempotency-Key"] = request.idempotency_key.encode()
        silence = (request.work_seconds or node_seconds) + _GRACE_SECONDS
        try:
            built = self._http.build_request(
                request.method,
                f"{node}{request.path}?{query}",
                content=request.body,
                headers=headers,
                timeout=httpx.Timeout(silence, connect=attempt_seconds),
            )
            response = self._http.send(built, stream=is_streamed)
            if not response.is_success:
                response.read()
        except (httpx.InvalidURL, httpx.LocalProtocolError, UnicodeEncodeError) as cause:
            raise Invalid(f"the request cannot be sent: {cause}") from cause
        except (httpx.ConnectError, httpx.ConnectTimeout) as cause:
            raise Unavailable(f"{node}: {cause}") from cause
        except httpx.TransportError as cause:
            raise _Lost(cause) from cause
        self._heard_at[node] = time.monotonic()
        if not response.is_success:
            raise _failure_in(response)
        return response


def _callers_level() -> int:
    """How far up the stack the first function outside this package is."""
    level = 1
    while sys._getframe(level).f_globals.get("__package__") == __package__:
        level += 1
    return level


def _with_key(error: Error, request: Request) -> Error:
    if isinstance(error, OutcomeUnknown):
        error.idempotency_key = request.idempotency_key
    return error


def _failure_in(response: httpx.Response) -> Exception:
    """An answer that is not a node's own is a proxy's, which may have passed the request on."""
    try:
        return from_json(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        cause = f"it answers {response.status_code} {response.reason_phrase}"
        return _Lost(cause) if response.is_server_error else Invalid(cause)
