"""The way into a cluster."""

import ssl
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ._errors import Invalid
from ._records import Duration, duration_text, seconds, to_json
from ._rows import Rows
from ._table import QUERY_SECONDS, Table
from ._transaction import Transaction
from ._transport import Request, Transport

Parameters = Sequence[Any] | Mapping[str, Any]


class Client:
    """A cluster, reached through the HTTP addresses of some of its nodes. Threads may share it.

    A request that fails at one node goes to the next, until `timeout`. Each write gets an
    idempotency key, so that it takes effect once however often it is sent. Without
    `idempotent_writes` a write costs less, and one whose answer is lost raises `OutcomeUnknown`.
    """

    def __init__(
        self,
        nodes: str | Sequence[str] = "127.0.0.1:7480",
        *,
        token: str | None = None,
        timeout: Duration = 10,
        tls: ssl.SSLContext | None = None,
        idempotent_writes: bool = True,
    ) -> None:
        addresses = nodes.replace(",", " ").split() if isinstance(nodes, str) else nodes
        self._transport = Transport(addresses, token, seconds(timeout), tls)
        self._idempotent_writes = idempotent_writes

    def table(self, name: str = "default") -> Table:
        return Table(name, self._transport, self.transaction)

    def transaction(self) -> Transaction:
        return Transaction(self._transport, self._idempotent_writes)

    def query(
        self, sql: str, parameters: Parameters = (), *, deadline: Duration = QUERY_SECONDS
    ) -> Rows:
        """Runs a statement that only reads. It has `?` or `:name` where its parameters go."""
        try:
            return self._run(sql, parameters, deadline, writes=False)
        except Invalid as error:
            if "without read_only" in str(error):
                raise Invalid("a statement that changes rows needs `execute`") from None
            raise

    def execute(
        self, sql: str, parameters: Parameters = (), *, deadline: Duration | None = None
    ) -> list[dict[str, Any]]:
        """Runs an `INSERT`, `UPDATE` or `DELETE` as one transaction.

        It gives `[{"rows": N}]`, or the rows of its `RETURNING`. A statement has no idempotency
        key, so it goes to another node only if it has certainly had no effect.
        """
        return list(self._run(sql, parameters, deadline or self._transport.timeout, writes=True))

    def _run(self, sql: str, parameters: Parameters, deadline: Duration, writes: bool) -> Rows:
        if isinstance(parameters, str | bytes):
            raise TypeError("parameters are a list or a dict, also where there is only one")
        values = dict(parameters) if isinstance(parameters, Mapping) else list(parameters)
        options = {
            "format": "arrays",
            "deadline": duration_text(deadline),
            "read_only": None if writes else "true",
        }
        body = to_json({"sql": sql, "parameters": values})
        request = Request(
            "POST", "/v1/query", options, body, writes=writes, work_seconds=seconds(deadline)
        )
        return Rows(self._transport.json_lines(request))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
