"""One exception for each outcome of a request that has not succeeded."""

from typing import Any


class Error(Exception):
    """A request has not succeeded. `step` is the step of a transaction that failed, from 0."""

    written = 0
    """How many of the first records `put_many` had written before."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class Invalid(Error):
    """The request is wrong or past a limit. Nothing was written, and a repeat will not help."""


class ConditionFailed(Error):
    """A condition was not met, so nothing was written."""


class Unavailable(Error):
    """No node could serve the request in time. Nothing was written, so it is safe to repeat."""


class OutcomeUnknown(Error):
    """The write may have taken effect, or may still.

    It is safe to repeat only with the same `idempotency_key`, if it had one.
    """

    idempotency_key: str | None = None


class NotAllowed(Error):
    """The token is missing or no longer valid, or its role is too low."""


class QueryWarning(UserWarning):
    """A query was answered, but probably does not ask what was meant."""


_BY_CODE = {
    "condition_failed": ConditionFailed,
    "unavailable": Unavailable,
    "outcome_unknown": OutcomeUnknown,
    "not_allowed": NotAllowed,
}


def from_json(error: dict[str, Any]) -> Error:
    """The exception for what a node has sent as `{"error": error}`."""
    return _BY_CODE.get(error["code"], Invalid)(error["message"], error.get("step"))
