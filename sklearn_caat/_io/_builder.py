"""`CohortBuilder` parses and validates batches from any source, and returns `CohortData`."""

import difflib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._io._cohort_data import CohortData
from sklearn_caat._io._dense import make_dense_sequences
from sklearn_caat._io._event_collector import EventCollector, UntimedValues
from sklearn_caat._io._event_store import EventStore, MemoryEventStore, UnsortedEvents
from sklearn_caat._io._event_times import TimeReader
from sklearn_caat._io._files import is_file_path, read_table
from sklearn_caat._io._format_inference import infer_format
from sklearn_caat._io._leak_detection import (
    find_constant_features,
    find_constant_variables,
    select_leak_candidates,
)
from sklearn_caat._io._meds import MedsBatch
from sklearn_caat._io._parquet import find_shards
from sklearn_caat._io._partitions import check_partitions
from sklearn_caat._io._table_batches import TableBatch, make_static_batch, make_table_batch
from sklearn_caat._parsing import (
    align_by_subject,
    check_placeholder_dates,
    factorize_ids,
    find_id_indices,
    index_by_subject,
    resolve_patient_ids,
)
from sklearn_caat._ragged import Floats
from sklearn_caat._records import (
    READ_OPTION_NAMES,
    STATIC_TIME,
    TEXT_DTYPE,
    DenseSequences,
    Events,
    Layout,
    RaggedRows,
    Schema,
    StaticTimes,
    Variables,
    find_first_times,
    format_names,
    hash_variable_names,
    is_table,
    match_columns,
    require_columns,
    to_dataframe,
)

# Limits on the search for misspelt option values, which is quadratic.
_MAX_UNMATCHED_NAMES = 100
_MAX_SUGGESTION_CANDIDATES = 1000
_MIN_SUGGESTION_SIMILARITY = 0.75
# A long table with fewer subjects may lack a variable by chance.
_MIN_SUBJECTS_FOR_TYPO_ERROR = 20


class EmptyTableError(ValueError):
    """A table has no rows. A caller that reads several tables may skip it."""


class _DenseRows(NamedTuple):
    """The unsorted rows of a dense modality."""

    table: pd.DataFrame
    sample_indices: NDArray[np.integer]  # -1 for padding
    times: Floats


class CohortBuilder:
    """Builds the `CohortData` of one source. An instance accumulates state, so it builds once.

    Parameters
    ----------
    options : dict
        The user's read options, as documented in `Cohort.from_long`.
    **schema_fields
        Other fields of `Schema`, such as the layout and the column roles.
    """

    def __init__(self, options: Mapping[str, object], **schema_fields: Any) -> None:
        unknown_names = sorted(options.keys() - READ_OPTION_NAMES)
        if unknown_names:
            raise TypeError(
                f"There is no option {unknown_names[0]!r}. Choose from {sorted(READ_OPTION_NAMES)}."
            )
        # static= and groups= can be patient data, which a schema never holds.
        schema_options: dict[str, Any] = dict(options)
        self._static_source = _get_static_source(options.get("static"))
        if self._static_source is not None:
            schema_options["static"] = ()
        self._groups_by_subject = None
        if pd.api.types.is_list_like(options.get("groups")):
            self._groups_by_subject = schema_options.pop("groups")
        self.schema = Schema(**schema_options, **schema_fields)

        self._subjects = pd.RangeIndex(0)
        self._first_times = np.empty(0)  # by sample; tracked only to validate static=
        self._source_columns: set[Hashable] = set()
        self._patient_id_parts: list[pd.Series] = []  # indexed by sample
        self._split_parts: list[pd.Series] = []  # indexed by subject id
        self._dense_rows: dict[str, _DenseRows] = {}  # by modality
        self._excluded_row_counts: Counter[str] = Counter()

    def build_from_file(self, path: Path) -> CohortData:
        """Build from a file of any supported type, or from a Parquet directory."""
        if path.is_dir():
            check_partitions(find_shards(path), self.schema)
        required_columns = self.schema.columns
        if self.schema.time is None and self.schema.static:
            # The subject column alone would match every sheet of a workbook.
            required_columns = [*required_columns, *self.schema.static]
        table, self.schema = read_table(path, required_columns, self.schema)
        return self.build_from_table(table)

    def build_from_table(self, table: pd.DataFrame) -> CohortData:
        """Build from a long or wide table in memory."""
        batch = make_table_batch(table, self.schema)
        return self.build_from_batches(lambda: [batch])

    def build_from_batches(
        self, make_batches: Callable[[], Iterable[TableBatch]], store: EventStore | None = None
    ) -> CohortData:
        """Build in two passes over ``make_batches()``: infer the format, then parse the values.

        Rows are sorted in ``store``, by default in memory.
        """
        schema = infer_format(make_batches(), self.schema)
        time_reader = TimeReader(store or MemoryEventStore(), schema)
        collector = EventCollector(time_reader)
        for batch in make_batches():
            self._add_batch(batch, schema, collector, time_reader)
        if self._static_source is not None:
            batch, static_schema = self._read_static_batch(schema)
            self._add_batch(batch, static_schema, collector, time_reader)
            schema = replace(schema, static_decimal_mark=static_schema.decimal_mark)
        self._check_subjects()

        events, variables, strings = collector.build_events(self._first_times, schema)
        blocks = self._build_dense_blocks(time_reader, schema)
        time_axis = time_reader.get_time_axis()
        if time_axis.kind == "date" and schema.layout != Layout.MEDS:
            check_placeholder_dates([events, *blocks.values()], schema.time)
        static_times = _build_static_times(collector, time_reader, events, blocks, schema)
        _check_option_names(schema, self._source_columns, variables.name, len(self._subjects))
        schema = self._finalize_schema(schema, events, variables, strings, blocks)
        return CohortData(
            subjects=self._subjects.rename(schema.subject),
            groups=self._resolve_groups(),
            splits=self._collect_splits(),
            events=events,
            variables=variables,
            strings=strings,
            blocks=blocks,
            clock=time_axis,
            static_times=static_times,
            schema=schema,
            left_out={
                reason: count for reason, count in self._excluded_row_counts.items() if count
            },
        )

    def _read_static_batch(self, schema: Schema) -> tuple[TableBatch, Schema]:
        """Read the table in static=, whose decimal mark may differ from the main table's."""
        id_column = schema.static_subject or schema.subject
        source = self._static_source
        is_file = isinstance(source, Path)
        if isinstance(source, Path):
            source, schema = read_table(source, [id_column], replace(schema, sheet=None))
        table = to_dataframe(source)
        columns = match_columns([*table.columns, table.index.name], [id_column])
        if id_column not in columns and (schema.static_subject or is_file):
            raise ValueError(
                f"static has no column {id_column!r}. Name its id column with static_subject=; it "
                f"has {format_names(table.columns)}."
            )
        table = index_by_subject(table, self._subjects, "static", id_column)
        batch = make_static_batch(table, schema)
        decimal_mark = schema.static_decimal_mark or schema.decimal_mark
        return batch, infer_format([batch], replace(schema, decimal_mark=decimal_mark))

    def _add_batch(
        self, batch: TableBatch, schema: Schema, collector: EventCollector, time_reader: TimeReader
    ) -> None:
        sample_indices = self._assign_sample_indices(batch)
        if batch.times is None:
            times = np.full(len(batch.ids), STATIC_TIME)
        else:
            times = time_reader.read_batch_times(batch, batch.times, sample_indices)
            if schema.static:
                np.fmin.at(self._first_times, sample_indices, times)

        untimed_parts = []
        for raw_values in batch.raw_values:
            untimed_values = collector.add_values(raw_values, sample_indices, times, schema)
            if untimed_values is not None:
                untimed_parts.append(untimed_values)
        if untimed_parts:
            _raise_missing_time_error(untimed_parts, schema)

        for modality, table in batch.dense.items():
            dense_sample_indices = np.where(batch.dense_row_mask, sample_indices, -1)
            self._dense_rows[modality] = _DenseRows(table, dense_sample_indices, times)
        if batch.groups is not None:
            pairs = pd.DataFrame({"sample": sample_indices, "groups": batch.groups.array})
            pairs = pairs.dropna().drop_duplicates()
            self._patient_id_parts.append(pairs.set_index("sample")["groups"])
        if isinstance(batch, MedsBatch) and batch.splits is not None:
            self._split_parts.append(batch.splits.dropna().astype(object))
        self._source_columns.update(batch.columns)
        self._excluded_row_counts.update(batch.excluded_row_counts)

    def _assign_sample_indices(self, batch: TableBatch) -> NDArray[np.integer]:
        """Return the sample index of each row, appending subjects that are new."""
        subjects = self._subjects
        has_subjects = len(subjects) > 0
        has_integer_ids = has_subjects and subjects.dtype.kind == "i"
        id_indices, ids = factorize_ids(batch.ids, from_text=has_integer_ids)
        if not has_subjects:
            if len(ids):
                self._subjects = ids
                self._first_times = np.full(len(ids), np.inf)
            return id_indices

        # The ids of timed batches are checked against each other once, in `_check_subjects`.
        is_static_table = batch.times is None
        sample_indices = find_id_indices(subjects, ids, str(batch.ids.name), check=is_static_table)
        is_new = sample_indices < 0
        if is_new.any():
            if is_static_table and is_new.all():
                raise ValueError(
                    "static shares no id with the table. Use the same subject ids in both, and "
                    "name their column with static_subject= if its name differs."
                )
            new_count = is_new.sum()
            sample_indices[is_new] = len(subjects) + np.arange(new_count)
            if subjects.dtype == TEXT_DTYPE:
                ids = ids.astype(TEXT_DTYPE)
            self._subjects = subjects.append(ids[is_new])
            self._first_times = np.append(self._first_times, np.full(new_count, np.inf))
        return sample_indices[id_indices]

    def _check_subjects(self) -> None:
        if not len(self._subjects):
            raise EmptyTableError("The table is empty. A cohort needs at least one subject.")
        if self._subjects.dtype.kind != "i":
            # Raises if the ids of different batches are inconsistent.
            factorize_ids(self._subjects.to_series(name=self.schema.subject))

    def _build_dense_blocks(
        self, time_reader: TimeReader, schema: Schema
    ) -> dict[str, DenseSequences]:
        blocks = {}
        for modality, rows in self._dense_rows.items():
            times = time_reader.resolve_dense_dates(rows.times, rows.sample_indices)
            blocks[modality] = make_dense_sequences(
                rows.table, rows.sample_indices, times, len(self._subjects), modality, schema
            )
        return blocks

    def _finalize_schema(
        self,
        schema: Schema,
        events: Events,
        variables: Variables,
        strings: NDArray[np.object_],
        blocks: dict[str, DenseSequences],
    ) -> Schema:
        """Record the dropped names and the leak candidates, and clear the applied options."""
        dropped_hashes = hash_variable_names([*schema.drop, *schema.absent_or_dropped], schema)
        constant_names = find_constant_variables(events, variables, strings, schema)
        timelines: list[RaggedRows] = [events, *blocks.values()]
        for block in blocks.values():
            constant_names += find_constant_features(block, timelines, schema)
        leak_candidates = select_leak_candidates(constant_names, variables, blocks.values(), schema)
        if variables.static.any():
            schema = replace(schema, static=())
        elif self._static_source is not None:  # a table of ids alone has no static covariates
            schema = replace(schema, static=None)
        return replace(
            schema.clear_applied_options(),
            dropped_hashes=tuple(np.unique(dropped_hashes).tolist()),
            constant=leak_candidates,
        )

    def _collect_splits(self) -> NDArray[np.object_] | None:
        """Return the MEDS split of each sample, if the source defines splits."""
        if not self._split_parts:
            return None
        subject_splits = pd.concat(self._split_parts)
        sample_indices = find_id_indices(
            self._subjects, subject_splits.index, "splits", check=False
        )
        splits = np.full(len(self._subjects), "", dtype=object)
        splits[sample_indices] = subject_splits
        return splits

    def _resolve_groups(self) -> np.ndarray:
        """Return the patient id of each sample: the subject id, unless groups= was passed."""
        subjects = self._subjects.rename(self.schema.subject)
        if self._groups_by_subject is not None:
            groups = align_by_subject(self._groups_by_subject, subjects, "groups", one_column=True)
            patient_ids = groups.reset_index(drop=True).dropna().rename("groups")
        elif self.schema.groups is not None:
            require_columns(self._source_columns, [self.schema.groups])
            patient_ids = pd.concat(self._patient_id_parts)
        else:
            return np.array(subjects)
        return resolve_patient_ids(patient_ids, len(subjects))


def _get_static_source(static: object) -> object | None:
    """Return the table or `Path` in the option static=, or None if it lists names."""
    if isinstance(static, pd.Series) and static.name is not None:
        return static.to_frame()
    if is_table(static):
        return static
    if isinstance(static, str | os.PathLike) and is_file_path(static):
        return Path(static)
    return None


def _build_static_times(
    collector: EventCollector,
    time_reader: TimeReader,
    events: Events,
    blocks: dict[str, DenseSequences],
    schema: Schema,
) -> StaticTimes | None:
    """Return when static covariates were first recorded, if any came from timed rows."""
    if not collector.static_parts or not (schema.static or time_reader.birth_events):
        return None
    return time_reader.collect_static_times(
        UnsortedEvents.from_parts(collector.static_parts),
        collector.list_raw_names(),
        find_first_times(events, list(blocks.values())),
    )


def _raise_missing_time_error(untimed_parts: list[UntimedValues], schema: Schema) -> NoReturn:
    names = [name for part in untimed_parts for name in part.variable_names]
    row_count = len(np.unique(np.concatenate([part.row_indices for part in untimed_parts])))
    detail = f" with a value of {format_names(names)}" if schema.layout == Layout.WIDE else ""
    raise ValueError(
        f"Column {schema.time!r} has no time, or an infinite one, in {row_count} row(s){detail}. "
        "Fill or remove those rows; covariates without a time belong in static=, and other "
        "columns in drop=."
    )


def _check_option_names(
    schema: Schema, columns: set[Hashable], variable_names: NDArray[np.object_], subject_count: int
) -> None:
    """Check that the names in options such as drop= and numeric= occur in the source.

    A wide table must have all of them. A long table may lack a variable by chance, so it only
    warns, unless a name in drop= or static= looks misspelt.
    """
    required_names = [*schema.drop, *(schema.static or ())]
    option_names = [*required_names, *schema.declared_variables]
    if schema.layout == Layout.WIDE:
        require_columns(sorted(columns, key=str), option_names)
        return
    if not option_names:
        return
    source_keys = schema.normalize_names([*variable_names, *columns])
    option_keys = schema.normalize_names(option_names)
    required_keys = schema.normalize_names(required_names)
    candidates = sorted(source_keys - option_keys)[:_MAX_SUGGESTION_CANDIDATES]
    for key in sorted(option_keys - source_keys)[:_MAX_UNMATCHED_NAMES]:
        matches = difflib.get_close_matches(key, candidates, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
        is_required = key in required_keys
        message = f"No column or variable is named {key!r}."
        if matches:
            message += f" Did you mean {matches[0]!r}?"
        if matches and is_required and subject_count >= _MIN_SUBJECTS_FOR_TYPO_ERROR:
            raise ValueError(message)  # a misspelt outcome would remain among the features
        if matches or is_required:
            warnings.warn(message, stacklevel=2)
