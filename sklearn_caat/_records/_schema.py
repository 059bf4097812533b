"""The schema of a cohort: the user's read options, the inferred format, and its provenance."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from enum import StrEnum
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._persistence import register_storable
from sklearn_caat._records._names import format_names, normalize_name, to_list

type Names = tuple[Hashable, ...]
# By truncation method, on the cohort's time axis: a duration for "first", a time for "until".
# None stands for a date or a time per sample, which cannot be applied to new subjects.
type Window = dict[str, float | None]

# The keyword options of `Cohort.from_long`, other than the column roles.
READ_OPTION_NAMES = {
    *("static", "static_subject", "drop", "groups", "modalities"),
    *("numeric", "categorical", "text", "missing", "case_sensitive"),
    *("time_unit", "time_format", "time_zone", "decimal", "encoding", "sheet"),
}
_VARIABLE_LIST_FIELDS = ("text", "categorical", "numeric", "constant", "gaps", "separating")
_TUPLE_FIELDS = (
    *_VARIABLE_LIST_FIELDS,
    *("drop", "absent_or_dropped", "dropped_hashes", "missing", "static"),
)
_OPTIONAL_TUPLE_FIELDS = ("static", "gaps")  # None differs from the empty tuple


class Layout(StrEnum):
    """The form of the input that a cohort was built from."""

    LONG = "long"  # a row per event
    WIDE = "wide"  # a row per visit and a column per variable
    MEDS = "meds"  # a data set in the Medical Event Data Standard
    ARRAYS = "arrays"  # from `Cohort.from_arrays`, or the output of a transformer
    BARE = "bare"  # an array without subject ids, passed directly to an estimator


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user specified. `Cohort.from_long` documents the options."""

    layout: Layout
    subject: Hashable = None
    time: Hashable = None
    variable: Hashable = None  # a tuple if several columns are joined
    value: Hashable = None
    groups: Hashable = None
    static: Names | None = None  # empty if the covariates are in a table, or declared absent
    static_subject: Hashable = None
    drop: Names = ()
    absent_or_dropped: Names = ()  # a model's outcome columns, which new records may lack
    modalities: dict[str, object] = field(default_factory=dict)  # each a name or a list of names
    text: Names = ()
    categorical: Names = ()
    numeric: Names = ()
    missing: tuple[Hashable, ...] = ()
    case_sensitive: bool = False
    time_unit: str | None = None
    time_format: str | None = None
    time_zone: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    separating: Names = ()  # static covariates that `Cohort.allow_separation` declares

    @property
    def roles(self) -> dict[str, Hashable]:
        """The column of each role that has one."""
        roles = {
            "subject": self.subject,
            "time": self.time,
            "variable": self.variable,
            "value": self.value,
        }
        return {role: column for role, column in roles.items() if column is not None}

    @property
    def columns(self) -> list[Hashable]:
        """The columns that a table must have, starting with the subject column."""
        return [name for role_columns in self.roles.values() for name in to_list(role_columns)]

    @property
    def declared_variables(self) -> list[Hashable]:
        """The variables whose kind or modality is declared."""
        members = [name for names in self.modalities.values() for name in to_list(names)]
        return [*self.text, *self.categorical, *self.numeric, *members]

    def normalize_names(self, names: Iterable[object]) -> set[str]:
        return {normalize_name(name, self.case_sensitive) for name in names}

    def match_names(
        self, names: Collection[object], declared_names: Collection[object] | None
    ) -> NDArray[np.bool_]:
        """Return a mask of the ``names`` that equal a declared name after normalisation."""
        if not declared_names:
            return np.zeros(len(names), dtype=bool)
        keys = self.normalize_names(declared_names)
        matches = [normalize_name(name, self.case_sensitive) in keys for name in names]
        return np.array(matches, dtype=bool)

    def _check_roles(self) -> None:
        for role, column in self.roles.items():
            if isinstance(column, list | set | pd.Index):
                separator = " " if role == "time" else "//"
                raise ValueError(
                    f"{role}= takes one column, not several. Join them into a new column first, "
                    f"as in table['a'].astype(str) + {separator!r} + table['b'].astype(str)."
                )
        columns = self.columns
        if len(set(columns)) < len(columns):
            raise ValueError(f"One column cannot have two roles: {self.roles}. Name one for each.")
        dropped_columns = set(self.drop) & set(columns)
        if dropped_columns:
            raise ValueError(
                f"Column {dropped_columns.pop()!r} has a role, so it cannot be in drop=."
            )
        if self.variable is not None and self.time is None:
            raise ValueError(
                "A long table needs time=. Add a column with the time at which each row was known."
            )
        if self.variable is None and self.value is not None:
            raise ValueError("value= needs variable=, the column that names what was measured.")

    def _check_value_options(self) -> None:
        non_numeric_names = self.normalize_names([*self.categorical, *self.text])
        conflicts = self.normalize_names(self.numeric) & non_numeric_names
        if conflicts:
            raise ValueError(
                f"{format_names(conflicts)} is in numeric= and has another kind. Choose one."
            )
        if "static" in self.modalities:
            raise ValueError(
                "The modality 'static' is reserved. Pass static covariates in static=."
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.time_format and "%" not in self.time_format:
            raise ValueError("Write time_format= with the codes of strftime, such as '%d/%m/%Y'.")


@dataclass(frozen=True, kw_only=True)
class InferredFormat:
    """What was inferred from the table. A model's values apply only where a table is ambiguous."""

    separator: str | None = None
    decimal_mark: str | None = None  # "" if combined tables differ
    static_decimal_mark: str | None = None  # of a separate static table
    date_order: str | None = None  # "dmy", "mdy" or "ymd"
    gaps: Names | None = None  # in combined tables, the variables whose blanks are missing values


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What was removed from the records or flagged in them, for a model to repeat or check."""

    dropped_hashes: tuple[int, ...] = ()  # of the names in drop=, which a model ignores too
    constant: Names = ()  # suspected label leaks: variables that are constant within subjects
    window: Window = field(default_factory=dict)


@register_storable("schema")
@dataclass(frozen=True, kw_only=True)
class Schema(Provenance, InferredFormat, ReadOptions):
    """The options of `Cohort.from_long`, with what was inferred. A fitted model stores it.

    The fields of its three bases are accessed, replaced and stored as one flat record.
    """

    def __post_init__(self) -> None:
        self._normalize_fields()
        self._check_roles()
        self._check_value_options()

    def _normalize_fields(self) -> None:
        """Convert user input, and the lists and strings of stored files, to the declared types."""
        if isinstance(self.missing, Mapping):
            raise TypeError("missing= lists values for all variables, so it cannot be a dict.")
        values = vars(self)  # writable, although the dataclass is frozen
        values["layout"] = Layout(self.layout)
        for name in _TUPLE_FIELDS:
            is_unset = values[name] is None and name in _OPTIONAL_TUPLE_FIELDS
            if type(values[name]) is not tuple and not is_unset:
                values[name] = tuple(to_list(values[name]))
        # A model file stores a date as text.
        values["missing"] = tuple(
            str(item) if isinstance(item, date | np.datetime64) else item for item in self.missing
        )
        values["modalities"] = dict(self.modalities or {})
        if isinstance(self.variable, list | pd.Index):
            columns = tuple(self.variable)
            values["variable"] = columns if len(columns) > 1 else next(iter(columns), None)

    def to_state(self) -> dict[str, object]:
        """Return the fields to store, with ``layout`` as plain text."""
        state = {item.name: vars(self)[item.name] for item in fields(self)}
        return state | {"layout": self.layout.value}

    def get_default_roles(self) -> dict[str, Hashable]:
        """Return the columns with which to read a new table. MEDS data and arrays name none."""
        return self.roles if self.layout in (Layout.LONG, Layout.WIDE) else {}

    def get_default_options(self) -> dict[str, object]:
        """Return the user's options that also apply to new records."""
        options: dict[str, object] = {
            "missing": self.missing,
            "case_sensitive": self.case_sensitive,
            "time_unit": self.time_unit,
            "time_format": self.time_format,
            "time_zone": self.time_zone,
        }
        return {name: value for name, value in options.items() if value}

    def get_format_defaults(self) -> dict[str, object]:
        """Return the fields that decide what a new table leaves ambiguous, or need not have."""
        return {
            "decimal_mark": self.decimal_mark or None,
            "static_decimal_mark": self.static_decimal_mark,
            "date_order": self.date_order,
            "absent_or_dropped": self.absent_or_dropped,
        }

    def clear_applied_options(self) -> Self:
        """Reset the options that have no further effect once the table is read."""
        return replace(
            self,
            drop=(),
            absent_or_dropped=(),
            static=None if self.static is None else (),
            modalities={},
            separator=None,
        )

    def map_variable_lists(self, transform: Callable[[Names], Iterable[Hashable]]) -> Self:
        """Apply ``transform`` to each non-empty list of variable names, to rename or filter it."""
        values = vars(self)
        changes: dict = {
            name: transform(values[name]) for name in _VARIABLE_LIST_FIELDS if values[name]
        }
        return replace(self, **changes)

    def remove_variable_names(self) -> Self:
        """Return the schema for a model to store: without variable names, which can be private."""
        return replace(self.map_variable_lists(lambda _: ()), gaps=None)
