"""The answer to a statement."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import pandas


class Rows(Iterator[dict[str, Any]]):
    """An iterator of rows, each a `dict` by column. They are read from the node as it goes."""

    def __init__(self, lines: Generator[Any, None, None]) -> None:
        self._lines = lines
        self.columns: list[str] = next(lines)

    def __next__(self) -> dict[str, Any]:
        return dict(zip(self.columns, next(self._lines), strict=True))

    def to_pandas(self) -> "pandas.DataFrame":
        """The remaining rows. The frame has its columns even without any."""
        import pandas

        rows = list(self._lines)
        frame = pandas.DataFrame(rows, columns=self.columns)
        for place in range(len(self.columns)):
            # Pandas would make reals of integers beside a null, which rounds the large ones.
            values = [row[place] for row in rows]
            if {type(value) for value in values} == {int, type(None)}:
                fits = all(value is None or -(2**63) <= value < 2**63 for value in values)
                frame.isetitem(place, pandas.array(values, dtype="Int64" if fits else object))
        return frame

    def close(self) -> None:
        """Stops the statement, if it still runs."""
        self._lines.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
