"""Tables in memory: reading their rows, and adding columns to a copy of the same kind.

No library is imported for this: whoever holds such a table has imported it already.
"""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from blockq.producer.tables.cells import plain_value, plain_values

Added = Mapping[str, Sequence[Any]]


class Frame(ABC):
    """A table of some library. `_columns` fits those that give a column by its name."""

    _chunk = 1024  # rows that are converted at a time

    def __init__(self, table: Any, names: list[str]) -> None:
        self._table, self.names = table, names

    def rows(self, wanted: Sequence[str]) -> Iterator[dict[str, Any]]:
        """With at least these columns, as Python's own values."""
        for start in range(0, self._length(), self._chunk):
            columns = self._columns(wanted, slice(start, start + self._chunk))
            rows = zip(*map(plain_values, columns), strict=True)
            yield from map(dict, map(partial(zip, wanted), rows))

    def row(self, number: int) -> dict[str, Any]:
        """With all its columns."""
        columns = self._columns(self.names, slice(number, number + 1))
        return {name: plain_values(each)[0] for name, each in zip(self.names, columns, strict=True)}

    @abstractmethod
    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        """The rows of these numbers, with these columns. A `range` starts at 0."""

    def _columns(self, names: Sequence[str], rows: slice) -> list[Any]:
        return [self._table[name][rows] for name in names]

    def _length(self) -> int:
        return len(self._table)


def as_frame(table: object) -> Frame:
    for module, name, adapter in _KINDS:
        if _is_a(table, module, name):
            return adapter(table)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping | str) for row in table):
        return _Dicts(table)
    if _is_a(table, "datasets", "DatasetDict"):
        raise TypeError("table takes one split of a DatasetDict, as in dataset['train']")
    if isinstance(table, Mapping):
        return _Columns(table)
    raise TypeError(
        "table takes a table of pandas, Polars, Arrow or datasets, a list of dicts or a dict of "
        f"columns, not this {type(table).__name__}"
    )


def refuse_unless_rows(rows: object) -> None:
    """For `map`. Iterating over most tables gives their columns."""
    kinds = [(module, name) for module, name, _ in _KINDS if module != "datasets"]
    if any(_is_a(rows, *kind) for kind in [*kinds, ("datasets", "DatasetDict")]):
        raise TypeError(
            f"map takes prompts or dicts of fields; for a {type(rows).__name__}, "
            "call table(rows, template='... {column}')"
        )
    if isinstance(rows, str | Mapping):
        raise TypeError("map takes many rows; for one request, call generate")


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _Dicts(Frame):
    def __init__(self, rows: Sequence[Mapping[Any, Any] | str]) -> None:
        rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
        super().__init__(rows, list({str(name): None for row in rows for name in row}))

    def rows(self, wanted: Sequence[str]) -> Iterator[dict[str, Any]]:
        names = set(wanted)
        for row in self._table:
            yield {str(name): plain_value(row[name]) for name in row if str(name) in names}

    def row(self, number: int) -> dict[str, Any]:
        return dict(self._table[number])

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        return [
            {**self._table[number], **{name: values[at] for name, values in added.items()}}
            for at, number in enumerate(numbers)
        ]


class _Columns(Frame):
    """A dict of lists or of NumPy's arrays, which is how Ray Data hands over a batch."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        super().__init__({str(name): columns[name] for name in columns}, list(map(str, columns)))
        for name, column in self._table.items():
            if not (isinstance(column, list | tuple) or _is_a(column, "numpy", "ndarray")):
                raise TypeError(
                    f"column {name!r} must be a list or an array; for one row, give [row]"
                )
            if len(column) != self._length():
                raise TypeError(f"the columns {self.names[0]!r} and {name!r} differ in length")

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        columns = {
            name: [each[n] for n in numbers] if isinstance(each, list | tuple) else each[[*numbers]]
            for name, each in self._table.items()
        }
        numpy = not all(isinstance(each, list) for each in columns.values())
        return columns | {name: _array(new) if numpy else list(new) for name, new in added.items()}

    def _length(self) -> int:
        return len(next(iter(self._table.values()), ()))


def _array(values: Sequence[Any]) -> Any:
    """Of objects, so that a failed row has None, and a long text does not widen all the others."""
    numpy = sys.modules["numpy"]
    items = (numpy.asarray(each) if isinstance(each, array) else each for each in values)
    return numpy.fromiter(items, object, len(values))


class _Pandas(Frame):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame, list(map(str, frame.columns)))

    def _columns(self, names: Sequence[str], rows: slice) -> list[Any]:
        return [self._table.iloc[rows, self.names.index(name)] for name in names]

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        taken = slice(len(numbers)) if isinstance(numbers, range) else numbers
        series, frame = sys.modules["pandas"].Series, self._table.iloc[taken].copy()
        for name, values in added.items():
            kinds = set(map(type, values)) - {type(None)}
            if kinds == {array}:  # embeddings
                values = [each and sys.modules["numpy"].asarray(each) for each in values]
                frame[name] = series(values, index=frame.index, dtype=object)
                continue
            # Without these, one gap would turn whole numbers into floats.
            gapped = "Int64" if kinds == {int} else "boolean" if kinds == {bool} else None
            huge = kinds == {int} and any(abs(value or 0) >= 2**63 for value in values)
            dtype = object if huge else gapped if None in values else None
            frame[name] = series(values, index=frame.index, dtype=dtype)
        return frame


class _Polars(Frame):
    def __init__(self, frame: Any) -> None:
        self._lazy = _is_a(frame, "polars", "LazyFrame")
        frame = frame.collect() if self._lazy else frame
        super().__init__(frame, frame.columns)

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        polars = sys.modules["polars"]
        is_head = isinstance(numbers, range)
        frame = self._table.head(len(numbers)) if is_head else self._table[numbers]
        for name, values in added.items():
            if any(isinstance(value, array) for value in values):  # embeddings
                lists = [each and each.tolist() for each in values]
                column = polars.Series(name, lists, dtype=polars.List(polars.Float32))
            elif any(value is not None for value in values):
                rows = [{name: value} for value in values]
                column = polars.DataFrame(rows, infer_schema_length=None, strict=False).to_series()
            else:
                column = polars.Series(name, values, dtype=polars.String)
            frame = frame.hstack([column])
        return frame.lazy() if self._lazy else frame


class _Arrow(Frame):
    _chunk = 256  # a row may hold a picture

    def __init__(self, table: Any) -> None:
        super().__init__(table, table.schema.names)

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        from blockq.producer.tables.write.arrow_types import to_array

        is_head = isinstance(numbers, range)
        table = self._table.slice(0, len(numbers)) if is_head else self._table.take(numbers)
        for name, values in added.items():
            table = table.append_column(name, to_array(values))
        return table


class _Dataset(Frame):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, dataset.column_names)

    def rows(self, wanted: Sequence[str]) -> Iterator[dict[str, Any]]:
        for part in self._table.select_columns(wanted).with_format("arrow").iter(self._chunk):
            yield from _Arrow(part).rows(wanted)

    def row(self, number: int) -> dict[str, Any]:
        return dict(self._table[number])

    def extended(self, numbers: Sequence[int], added: Added) -> Any:
        from blockq.producer.tables.write.arrow_types import to_array

        dataset = self._table
        if numbers != range(len(dataset)):
            dataset = dataset.select(numbers)
        for name, values in added.items():
            dataset = dataset.add_column(name, to_array(values))
        return dataset


_KINDS: list[tuple[str, str, Callable[[Any], Frame]]] = [
    ("pandas", "DataFrame", _Pandas),
    ("polars", "DataFrame", _Polars),
    ("polars", "LazyFrame", _Polars),
    ("pyarrow", "Table", _Arrow),
    ("pyarrow", "RecordBatch", _Arrow),
    ("datasets", "Dataset", _Dataset),
]
