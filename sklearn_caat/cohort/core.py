"""The `Cohort` class: the documented methods over `CohortData`.

The logic is in this package's private modules. Pickles name this module, so the class stays here.
"""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike

from sklearn_caat._io import (
    CohortBuilder,
    CohortData,
    combine_cohort_data,
    deserialize_cohort_data,
    read_cohort_data,
    recode_cohort_data,
    serialize_cohort_data,
)
from sklearn_caat._model_selection import SplitProvenance
from sklearn_caat._ragged import Indices, compute_run_positions
from sklearn_caat._records import (
    DenseSequences,
    Layout,
    Schema,
    count_time_points,
    join_blocks_on_time,
    to_dataframe,
    to_list,
)
from sklearn_caat.cohort._alignment import (
    Column,
    align_to_samples,
    check_label_order,
    make_patient_folds,
    make_sample_index,
)
from sklearn_caat.cohort._blocks import add_dense_modality, list_modalities, replace_contents
from sklearn_caat.cohort._construction import (
    ArrayByModality,
    build_from_arrays,
    build_from_file,
    convert_to_directory,
)
from sklearn_caat.cohort._describe import describe_variables
from sklearn_caat.cohort._export import export_events, export_static_covariates, export_steps
from sklearn_caat.cohort._landmarks import sample_at_times, sample_on_grid
from sklearn_caat.cohort._selection import (
    declare_separating_covariates,
    disable_patient_overlap_check,
    get_split_provenance,
    resolve_sample_indices,
    select_meds_splits,
    take_samples,
)
from sklearn_caat.cohort._truncation import (
    truncate_at_time,
    truncate_to_duration,
)

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cohort(CohortData):
    """Immutable, ragged health records: one sample per subject.

    Build one with `from_long`, `from_wide`, `from_arrays` or `read`. It is indexed like an array
    of samples, so scikit-learn's splitters and searches keep each record whole.

    Attributes
    ----------
    subjects : pandas.Index
        The subject of each sample, in order of first appearance.
    groups : numpy.ndarray
        The patient of each sample; the subject unless ``groups=`` was given.
    splits : numpy.ndarray or None
        The split of each sample, if the cohort is of a MEDS data set that defines splits.
    schema : Schema
        How the table was read, with the inferred ``decimal_mark`` and ``date_order``.

    Examples
    --------
    >>> visits = pd.DataFrame({"id": ["b", "b", "a"], "day": [0, 9, 4], "hr": [71, 88, 64]})
    >>> X = Cohort.from_wide(visits, subject="id", time="day")
    >>> X
    Cohort(2 samples, 1 variables, modalities: numeric)
    >>> X[[1]].subjects.tolist()
    ['a']
    """

    # Construction

    @classmethod
    def from_long(
        cls,
        events: object,
        *,
        subject: Hashable,
        time: Hashable,
        variable: Hashable | list[Hashable],
        value: Hashable = None,
        **options: object,
    ) -> Self:
        """Build a cohort from a table with a row per measurement, code or note.

        Parameters
        ----------
        events : pandas, Polars or Arrow table
        subject, time, variable, value : column names
            Matched without regard to letter case and spacing. Times are numbers, datetimes,
            timedeltas or text. Without ``value`` every variable is a code. ``variable`` may list
            several columns, such as an item and its unit, which are joined as ``50912//mg/dL``.

        Other Parameters
        ----------------
        static : table, path or list of names, optional
            Static covariates, known at the start of each record: columns or variables, or a table
            with the subject column or indexed by subject. A subject that is only in that table has
            an empty history. ``[]`` declares none, for a model that was fitted with some.
        static_subject : column name, optional
            The id column of a static table, if its name is not ``subject``.
        drop : list of names, optional
            Columns or variables to leave out, such as outcomes; also of a static table.
        groups : column name or Series by subject, optional
            The patient of each subject, where a subject is one stay of several.
        modalities : dict, optional
            Modality name to variable names. Other variables are grouped by kind.
        numeric, categorical, text : list of variable names, optional
            Variables whose kind is declared rather than inferred.
        missing : value or list of values, optional
            Numbers or words that stand for a missing value, such as ``-999``.
        case_sensitive : bool, default=False
            Distinguish names and categories that differ only in letter case.
        time_unit : str, optional
            The unit of numeric times, such as ``"h"`` or ``"D"``, so that durations can be used.
        time_format : str, optional
            How dates are written, such as ``"%d/%m/%Y"``, where that is ambiguous.
        time_zone : str, optional
            The time zone of times that have no UTC offset, such as ``"Europe/Paris"``.
        decimal : {".", ","}, optional
            The decimal mark of numbers given as text, if it cannot be inferred.
        encoding : str, optional
            The encoding of text files. By default UTF-8, with or without a byte-order mark.
        sheet : str, optional
            The sheet of a workbook, if several have the columns.

        Examples
        --------
        >>> events = pd.DataFrame({"id": 1, "hour": [0, 0, 5], "name": ["hr", "eyes", "hr"]})
        >>> events["value"] = [71, "To Pain", ">180"]
        >>> X = Cohort.from_long(events, subject="id", time="hour", variable="name", value="value")
        >>> X.describe()[["kind", "count", "censored"]]
                         kind  count  censored
        variable
        eyes      categorical      1         0
        hr            numeric      2         1
        """
        builder = CohortBuilder(
            options, layout=Layout.LONG, subject=subject, time=time, variable=variable, value=value
        )
        return cls.from_data(builder.build_from_table(to_dataframe(events)))

    @classmethod
    def from_wide(
        cls, visits: object, *, subject: Hashable, time: Hashable, **options: object
    ) -> Self:
        """Build a cohort from a table with a row per visit and a column per variable.

        Parameters
        ----------
        visits : pandas, Polars or Arrow table
        subject, time, **options
            As in `from_long`. ``fit`` raises ``ValueError`` for a column that is constant within
            each subject, unless ``static``, ``drop`` or ``numeric`` names it. With ``time=None``
            the table holds only the static covariates that ``static`` names, for `combine`.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": [1, 1, 2], "day": [0, 9, 4], "hr": [71, None, 64]})
        >>> visits["sex"], visits["died"] = ["f", "f", "m"], [0, 0, 1]
        >>> Cohort.from_wide(visits, subject="id", time="day", static=["sex"], drop=["died"])
        Cohort(2 samples, 2 variables, modalities: numeric, static)
        """
        builder = CohortBuilder(options, layout=Layout.WIDE, subject=subject, time=time)
        return cls.from_data(builder.build_from_table(to_dataframe(visits)))

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, ArrayLike],
        *,
        times: ArrayByModality = None,
        lengths: ArrayByModality = None,
        pad_value: float | None = None,
        groups: ArrayLike | None = None,
        **options: object,
    ) -> Self:
        """Build a cohort from ``(subjects, steps, features)`` arrays, one per modality.

        Parameters
        ----------
        arrays : dict
            Modality name to array. NaN is missing, and a step with no value is skipped.
        times : array of shape (subjects, steps) or (steps,), or a dict of them, optional
            By default 0, 1, 2, ... A dict by modality aligns modalities measured at other times.
        lengths : array of shape (subjects,), or a dict of them, optional
            The number of steps before the padding.
        pad_value : float, optional
            A step is padding if all of a modality's features have this value. Zero is also a
            measurement, so it must fill the step in all modalities that share their steps. For a
            code that marks single missing values, use ``missing``.
        groups : array of shape (subjects,), optional
            The patient of each subject.
        **options
            As in `from_long`. Subjects are 0, 1, 2, ... and variables are named as ``"vitals_0"``.

        Examples
        --------
        >>> vitals = np.array([[[71.0], [88.0]], [[64.0], [-50.0]]])
        >>> Cohort.from_arrays({"vitals": vitals}, pad_value=-50).lengths
        array([2, 1])
        """
        return cls.from_data(build_from_arrays(arrays, times, lengths, pad_value, groups, options))

    @classmethod
    def read(
        cls,
        path: PathLike,
        *,
        subject: str | EllipsisType = ...,
        time: str | EllipsisType | None = ...,
        variable: str | list[str] | EllipsisType | None = ...,
        value: str | EllipsisType | None = ...,
        schema: Schema | None = None,
        **options: object,
    ) -> Self:
        """Read a file: a long table if ``variable`` is given, or else a wide one.

        It may be delimited text, Parquet (also a directory), a workbook, Stata, SAS or SPSS, each
        also compressed or alone in a zip archive.

        Parameters
        ----------
        path : path
        subject, time, variable, value, **options
            As in `from_long`. ``subject`` and ``time`` are required, unless ``schema`` has them.
        schema : Schema, optional
            A fitted model's ``schema_``, to read new records as its training records were read.
            It supplies the columns, ``missing``, ``case_sensitive`` and time options that are
            omitted, and the decimal mark and date order where the file is ambiguous. It stores no
            variable names, so pass ``static`` again.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "visits.csv")
        ...     _ = path.write_text("Ward 3\\nID;Day;Temp\\n007;31.01.2024;37,5\\n")
        ...     Cohort.read(path, subject="id", time="day").subjects.tolist()
        ['007']
        """
        roles = {"subject": subject, "time": time, "variable": variable, "value": value}
        return cls.from_data(build_from_file(Path(path), roles, options, schema))

    @classmethod
    def combine(cls, cohorts: Iterable["Cohort"] | Mapping[str, "Cohort"]) -> Self:
        """Join the cohorts of several tables by subject id, keeping every subject.

        Their times must be of one type, and a variable that is in two must have one kind.

        Parameters
        ----------
        cohorts : list of Cohort, or dict of name to Cohort
            In a dict, each becomes a modality. Static covariates stay static.

        Examples
        --------
        >>> labs = pd.DataFrame({"id": [1, 1, 2], "day": [0, 9, 4], "crp": [3, 80, 5]})
        >>> drugs = pd.DataFrame({"id": [1, 3], "day": [9, 2], "drug": ["cefuroxime", "aspirin"]})
        >>> labs = Cohort.from_wide(labs, subject="id", time="day")
        >>> drugs = Cohort.from_long(drugs, subject="id", time="day", variable="drug")
        >>> Cohort.combine({"labs": labs, "drugs": drugs})
        Cohort(3 samples, 3 variables, modalities: drugs, labs)
        """
        return cls.from_data(combine_cohort_data(cohorts))

    @classmethod
    def convert(
        cls,
        source: PathLike | Sequence[PathLike],
        folder: PathLike,
        *,
        subject: str | None = None,
        time: str | None = None,
        variable: str | list[str] | None = None,
        value: str | None = None,
        verbose: bool = False,
        **options: object,
    ) -> Self:
        """Convert records too large for memory to a cohort on disk, and `open` it.

        Parameters
        ----------
        source : path or list of paths
            Long Parquet files or directories of them, with rows in any order and any hive
            partitions as columns; or a MEDS directory, whose splits are kept.
        folder : path
            The output directory, which must not exist. It is created atomically.
        subject, time, variable, value, **options
            As in `from_long`. For MEDS, name no column.
        verbose : bool, default=False
            Show progress on standard error.

        Examples
        --------
        >>> import tempfile
        >>> events = pd.DataFrame({"id": [1, 2, 1], "t": [0, 0, 5], "code": ["I10", "E11", "E11"]})
        >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        ...     events.to_parquet(f"{root}/0.parquet")
        ...     X = Cohort.convert(root, f"{root}/cohort", subject="id", time="t", variable="code")
        ...     X.lengths
        array([2, 1])
        """
        if Path(folder).exists():
            raise FileExistsError(
                f"{folder} exists. Use Cohort.open, or remove it to convert anew."
            )
        sources = [Path(path) for path in to_list(source)]
        roles = {"subject": subject, "time": time, "variable": variable, "value": value}
        convert_to_directory(sources, Path(folder), roles, options, verbose)
        return cls.open(folder)

    @classmethod
    def open(cls, folder: PathLike) -> Self:
        """Open a directory written by `convert`. Its events are memory-mapped, and not pickled."""
        return cls.from_data(read_cohort_data(Path(folder)))

    # Selection and alignment

    def __getitem__(self, key: int | slice | ArrayLike) -> Self:
        return take_samples(self, resolve_sample_indices(self, key))

    def take(self, indices: ArrayLike, axis: int = 0) -> Self:
        """Select samples by position. ``axis`` is ignored; scikit-learn passes it."""
        return take_samples(self, np.asarray(indices))

    def select_split(self, split: str | list[str]) -> Self:
        """Select the samples of some splits of a MEDS data set.

        ``fit`` raises ``ValueError`` for samples of ``"held_out"``, unless that split is named here
        or in the ``split`` parameter of `datasets.read_meds`.

        Parameters
        ----------
        split : str or list of str
            Values of ``X.splits``, such as ``"train"`` or ``["train", "tuning"]``.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> from sklearn_caat.datasets import read_meds
        >>> events = pd.DataFrame({"subject_id": [1, 2], "time": pd.Timestamp(0), "code": "I10"})
        >>> splits = pd.DataFrame({"subject_id": [1, 2], "split": ["held_out", "train"]})
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for name, table in ("data/0", events), ("metadata/subject_splits", splits):
        ...         pathlib.Path(root, name).parent.mkdir()
        ...         table.to_parquet(f"{root}/{name}.parquet")
        ...     read_meds(root).data.select_split("train").subjects.tolist()
        [2]
        """
        return select_meds_splits(self, to_list(split))

    @property
    def index(self) -> pd.Index:
        """The samples' labels: subjects, or (subject, time) pairs after `at`."""
        return make_sample_index(self)

    def align(self, values: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
        """Put a Series or DataFrame in the cohort's order, matching by subject id.

        The ids are a DataFrame's subject column, or else the index. After `at`, values indexed by
        (subject, time) are matched by both.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": ["p2", "p1"], "day": 0, "hr": [71, 88]})
        >>> X = Cohort.from_wide(visits, subject="id", time="day")
        >>> X.align(pd.Series({"p1": 0, "p2": 1})).tolist()
        [1, 0]
        """
        return align_to_samples(self, values, "values").set_axis(self.index)

    def check_label_order(self, y: object, name: str = "y") -> None:
        """Raise if the index or length of the labels ``y`` does not match the cohort's."""
        check_label_order(self, y, name)

    def folds(
        self, y: ArrayLike | None = None, n_splits: int = 5, *, random_state: int | None = 0
    ) -> list[tuple[Indices, Indices]]:
        """Make shuffled cross-validation splits for ``cv=`` that are grouped by patient.

        They are stratified by ``y``, if it is passed: by class, by quantile of a number, or by the
        ``event`` and ``duration`` of a survival target.

        Examples
        --------
        >>> X = Cohort.from_arrays({"hr": np.ones((8, 2, 1))}, groups=[0, 0, 1, 1, 2, 2, 3, 3])
        >>> [len(test) for _, test in X.folds([0, 0, 0, 0, 1, 1, 1, 1], n_splits=2)]
        [4, 4]
        """
        return make_patient_folds(self, y, n_splits, random_state)

    # Checks for leakage

    def get_split_provenance(self) -> SplitProvenance:
        """Return the samples' indices in the cohort that they were selected from."""
        return get_split_provenance(self)

    def allow_shared_patients(self) -> Self:
        """Declare that splits of this cohort may put a patient on both sides, as one by time does.

        It also lets `evaluation.report` score patients that the model was fitted on.

        Examples
        --------
        >>> from sklearn_caat import SummaryFeatures
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5, 9], "hr": [71, 88, 64]})
        >>> X = Cohort.from_wide(visits, subject="id", time="day").at([1, 1, 1], [1, 5, 9])
        >>> X = X.allow_shared_patients()
        >>> len(SummaryFeatures().fit(X[:2], [0, 1]).transform(X[2:]))
        1
        """
        return disable_patient_overlap_check(self)

    def allow_separation(self, names: str | list[str]) -> Self:
        """Declare static covariates that are known at the prediction time, however predictive.

        Otherwise ``fit`` rejects a static covariate that alone separates the outcome almost
        perfectly, since such a covariate is usually recorded after the outcome.

        Parameters
        ----------
        names : str or list of str

        Examples
        --------
        >>> from sklearn_caat import SummaryFeatures
        >>> visits = pd.DataFrame({"id": range(60), "day": 0, "hr": 70, "stage": [1, 4] * 30})
        >>> X = Cohort.from_wide(visits, subject="id", time="day", static=["stage"])
        >>> SummaryFeatures().fit(X.allow_separation("stage"), [0, 1] * 30)
        SummaryFeatures()
        """
        return declare_separating_covariates(self, names)

    # Truncation

    def until(self, t: object) -> Self:
        """Keep the events at or before ``t``: one time, or a Series by subject.

        An event that has only a date is at the end of that day. A ``t`` that is only a date is
        00:00, but in a cohort of dates it includes that day.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5, 9], "hr": [71, 88, 64]})
        >>> Cohort.from_wide(visits, subject="id", time="day").until(5).lengths
        array([2])
        """
        return truncate_at_time(self, t)

    def first(self, duration: object) -> Self:
        """Keep the events within ``duration`` of each subject's first event, both ends included.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5, 9], "hr": [71, 88, 64]})
        >>> Cohort.from_wide(visits, subject="id", time="day", time_unit="D").first("48h").lengths
        array([1])
        """
        return truncate_to_duration(self, duration)

    def at(self, subjects: Column, times: object, *, include_others: bool = False) -> Self:
        """Make one sample per (subject, prediction time) pair, truncated at that time.

        Samples of one subject share its events in memory, and its entry in `groups`. ``times``
        is one time, a time for each pair, or a Series by subject.

        With ``include_others``, each subject that is not in ``subjects`` gets one sample at its
        last event, so that unlabelled records can be used in pre-training. These samples are last.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5, 9], "hr": [71, 88, 64]})
        >>> Cohort.from_wide(visits, subject="id", time="day").at([1, 1], [0, 6]).lengths
        array([0, 2])
        """
        return sample_at_times(self, subjects, times, include_others)

    def every(self, step: object) -> Self:
        """Make a sample at each subject's first event, and every ``step`` until its last.

        This is `at` on a regular grid. A subject without a timed event has no sample.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5, 9], "hr": [71, 88, 64]})
        >>> Cohort.from_wide(visits, subject="id", time="day").every(3).index.tolist()
        [(1, 1.0), (1, 4.0), (1, 7.0)]
        """
        return sample_on_grid(self, step)

    # Changes of content

    def with_modality(
        self,
        name: str,
        values: np.ndarray | pd.DataFrame,
        *,
        subjects: Column,
        times: Column,
        numeric: Sequence[str] | None = None,
    ) -> Self:
        """Add a dense modality, such as methylation, measured at its own times.

        Parameters
        ----------
        name : str
        values : array or DataFrame of shape (measurements, features)
        subjects, times : arrays of shape (measurements,)
            Rows of subjects that are not in the cohort are left out.
        numeric : list of names, optional
            Features that are measurements, although they are constant within each subject.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": [1, 1, 2], "day": [0, 9, 4], "hr": [71, 88, 64]})
        >>> X = Cohort.from_wide(visits, subject="id", time="day")
        >>> X.with_modality("omics", np.ones((2, 5000)), subjects=[1, 2], times=[3, 4])
        Cohort(2 samples, 5001 variables, modalities: numeric, omics)
        """
        return add_dense_modality(self, name, values, subjects, times, numeric)

    def with_steps(self, blocks: dict[str, DenseSequences]) -> Self:
        """Return the same samples with ``blocks`` as their only content, as a transformer does."""
        return replace_contents(self, blocks)

    def recode(self, table: pd.DataFrame) -> Self:
        """Rename variables and convert their units, so that a model from another site reads them.

        Parameters
        ----------
        table : DataFrame
            A row per ``variable``, with any of ``to`` (its new name), ``factor`` and ``offset``.
            A value becomes ``value * factor + offset``. Variables that get one name are joined,
            and those that the table does not list stay as they are.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [1, 5], "temp_f": [98.6, 102.2]})
        >>> rule = {"variable": "temp_f", "to": "temp", "factor": 5 / 9, "offset": -160 / 9}
        >>> X = Cohort.from_wide(visits, subject="id", time="day").recode(pd.DataFrame([rule]))
        >>> X.describe().index.tolist()
        ['temp']
        """
        return self.from_data(recode_cohort_data(self, table))

    # Inspection and export

    def describe(self) -> pd.DataFrame:
        """Tabulate each variable's kind, modality and coverage (the fraction of samples with it).

        Each input row, or cell of a wide table, is in one of four counts. ``count`` is the values
        in use, of which ``censored`` are bounds such as ``>60``. ``repeated`` is exact duplicates.
        ``empty`` is missing values. ``left_out`` is rows after a cutoff or of unselected samples.
        Rows of no variable are listed by the reason for their exclusion, such as ``(dropped)``.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": [1, 1, 2], "day": [0, 9, 4], "hr": [71, 88, None]})
        >>> Cohort.from_wide(visits, subject="id", time="day").describe().iloc[:, 2:]
                  coverage  count  censored  repeated  empty  left_out
        variable
        hr             0.5      2         0         0      1         0
        """
        return describe_variables(self)

    @property
    def modalities(self) -> list[str]:
        """The names of the modalities; that of static covariates is ``"static"``."""
        return list_modalities(self)

    @property
    def is_sequences(self) -> bool:
        """Whether the cohort holds only dense steps, such as arrays or embeddings."""
        return bool(self.blocks) and not len(self.variables.name)

    @property
    def lengths(self) -> Indices:
        """The number of steps of each sample; for raw records, of distinct times."""
        if self.is_sequences:
            return join_blocks_on_time(list(self.blocks.values()), include_values=False).sizes
        return count_time_points([self.events, *self.blocks.values()])

    @property
    def shape(self) -> tuple[int, ...]:
        """``(samples, max_length, features)`` for sequences, and ``(samples,)`` for raw records."""
        if not self.is_sequences:
            return (len(self),)
        return len(self), int(self.lengths.max(initial=0)), self._count_dense_features()

    def _count_dense_features(self) -> int:
        return sum(len(block.names) for block in self.blocks.values())

    def to_dense_sequences(self) -> DenseSequences:
        """Return all steps of a cohort of sequences as one block with contiguous samples."""
        if not self.is_sequences:
            raise ValueError(
                "This Cohort holds raw records, not sequences of vectors. Put CAATEmbedder(), "
                "StepVectorizer() or SummaryFeatures() first in the pipeline."
            )
        return join_blocks_on_time(list(self.blocks.values()))

    def to_events(self) -> pd.DataFrame:
        """Return the samples' timed events as a long table that `from_long` can read.

        Its columns are the subject's, ``time``, ``variable`` and ``value``. After `at`, each sample
        has its own rows, with its ``prediction_time``.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": 1, "day": [0, 9], "hr": [71, 88]})
        >>> Cohort.from_wide(visits, subject="id", time="day").until(5).to_events()
           id  time variable  value
        0   1   0.0       hr   71.0
        """
        return export_events(self)

    def to_static(self) -> pd.DataFrame:
        """Return the static covariates, a row per sample. A code that is present is ``True``.

        Examples
        --------
        >>> visits = pd.DataFrame({"id": [1, 2], "day": 0, "hr": [71, 88], "sex": ["f", "m"]})
        >>> X = Cohort.from_wide(visits, subject="id", time="day", static=["sex"])
        >>> X.to_static()["sex"].tolist()
        ['f', 'm']
        """
        return export_static_covariates(self)

    def to_frame(self) -> pd.DataFrame:
        """Tabulate a cohort of sequences, a row per step, indexed by sample and the step's time.

        Examples
        --------
        >>> Cohort.from_arrays({"hr": [[[71.0], [88.0]]]}, times=[0, 5]).to_frame().to_numpy()
        array([[71.],
               [88.]], dtype=float32)
        """
        return export_steps(self, self.to_dense_sequences())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        block = self.to_dense_sequences()
        padded = np.full(self.shape, np.nan, dtype=dtype or np.float32)
        padded[block.get_sample_indices(), compute_run_positions(block.sizes)] = block.values
        return padded

    def __repr__(self) -> str:
        variable_count = len(self.variables.name) + self._count_dense_features()
        modalities = ", ".join(self.modalities)
        return f"Cohort({len(self)} samples, {variable_count} variables, modalities: {modalities})"

    def __getstate__(self) -> dict[str, Any]:
        return serialize_cohort_data(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(deserialize_cohort_data(state)))
