"""The client of Kruh, a self-organising key-value and table store."""

from importlib.metadata import version as _version

from ._client import Client
from ._errors import (
    ConditionFailed,
    Error,
    Invalid,
    NotAllowed,
    OutcomeUnknown,
    QueryWarning,
    Unavailable,
)
from ._records import Added, Record, Version
from ._rows import Rows
from ._table import Table
from ._transaction import Transaction
from ._watch import CaughtUp, Deleted

__version__ = _version("kruh")

__all__ = [
    "Added",
    "CaughtUp",
    "Client",
    "ConditionFailed",
    "Deleted",
    "Error",
    "Invalid",
    "NotAllowed",
    "OutcomeUnknown",
    "QueryWarning",
    "Record",
    "Rows",
    "Table",
    "Transaction",
    "Unavailable",
    "Version",
]
