"""A table that knows where each row came from, and the loose matching of column names."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd


def name_key(name: Any) -> str:
    """What identifies a column: "Blood Pressure " and "blood_pressure" are the same one."""
    return re.sub(r"[\s_\u200b\ufeff-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def as_names(names: Any) -> list[Any]:
    """A list of column names from none, one or several."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def listing(values: Iterable[Any], most: int = 12) -> str:
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(f"{value!r:.60}" for value in values[:most]) + more


def find_column(name: Any, columns: Iterable[Any]) -> Any:
    """The column called `name`, exactly or else loosely."""
    columns = list(columns)
    matches = [column for column in columns if column == name]
    matches = matches or [column for column in columns if name_key(column) == name_key(name)]
    if not matches:
        raise ValueError(f"There is no column {name!r}. The columns are {listing(columns, 30)}.")
    if len(matches) > 1:
        raise ValueError(f"{name!r} could be any of the columns {listing(matches)}; rename one.")
    return matches[0]


@dataclass(frozen=True)
class Table:
    """Rows indexed by their first position, which `where` turns into "line 5 of a.csv"."""

    frame: pd.DataFrame
    where: Callable[[int], str]

    def cell(self, column: Any, row: int) -> str:
        """The start of a message about one cell."""
        value = self.frame[column].loc[[row]].tolist()[0]
        return f"Column {column!r} has {value!r:.60} in {self.where(row)}"
