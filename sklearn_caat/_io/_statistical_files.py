"""Read SAS, SPSS and Stata files with pyreadstat, which is an optional dependency."""

import codecs
import io
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._parsing import get_missing_numbers
from sklearn_caat._records import Schema, match_columns, to_dataframe, to_list

if TYPE_CHECKING:
    from pyreadstat import metadata_container


class _TimeEncoding(NamedTuple):
    """A stored number ``x`` means ``origin + x * scale`` in NumPy's time ``unit``."""

    origin: str | None  # None for a duration
    unit: str
    scale: float


# Keys are patterns of display formats. pyreadstat's conversion is disabled, because it knows only
# half of these formats and wraps durations around at 24 hours.
_SAS_DATETIME_FORMATS = (
    "DATE(TIME|AMPM)|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|MDYAMPM|NLDATM.*|EURDFDT"
    "|(B|E|IS)8601(D[NTXZ]|LX)"
)
_SAS_DATE_FORMATS = (
    "DATE|DAY|DOWNAME|JUL(DAY|IAN)|MON(NAME|TH|YY)|QTRR?|WEEK(DAY|[UVW])|(WEEK|WORD)DAT[EX]|YEAR"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYMON|YYWEEK[UVW]|MINGUO|NENGO|PDJUL[GI]"
    "|NLDATE.*|EURDF(?!DT).*|(B|E|IS)8601DA"
)
_SAS_DURATION_FORMATS = "TIME(AMPM)?|TOD|HHMM|HOUR|MMSS|NLTIM(E|AP)|(B|E|IS)8601(T[MXZ]|LZ)"
_SAS_TIME_ENCODINGS = {
    _SAS_DATETIME_FORMATS: _TimeEncoding("1960", "us", 1e6),
    _SAS_DATE_FORMATS: _TimeEncoding("1960", "s", 86_400),
    _SAS_DURATION_FORMATS: _TimeEncoding(None, "us", 1e6),
}
_SPSS_TIME_ENCODINGS = {
    "[AEJS]?DATE|DATETIME|YMDHMS|(Q|MO|WK)YR": _TimeEncoding("1582-10-14", "ms", 1e3),
    "[DM]?TIME": _TimeEncoding(None, "us", 1e6),
}
_STATA_TIME_ENCODINGS = {
    "%-?t[cC].*": _TimeEncoding("1960", "ms", 1),
    "%-?t?d.*": _TimeEncoding("1960", "s", 86_400),
    "%-?tw.*": _TimeEncoding("1960", "D", 365.25 / 52),
    "%-?tm.*": _TimeEncoding("1960", "M", 1),
    "%-?tq.*": _TimeEncoding("1960", "M", 3),
    "%-?th.*": _TimeEncoding("1960", "M", 6),
    "%-?ty.*": _TimeEncoding("0000", "Y", 1),
}
_TRANSPORT_RECORD_BYTES = 80
_TRANSPORT_MEMBER_HEADER = b"HEADER RECORD*******MEMB"


def read_sas(content: bytes, required_columns: Sequence[Hashable], schema: Schema) -> pd.DataFrame:
    """Read a SAS data set (.sas7bdat)."""
    import pyreadstat

    table, metadata = _parse_content(pyreadstat.read_sas7bdat, content, schema.encoding)
    return _decode_columns(table, metadata, _SAS_TIME_ENCODINGS, required_columns, schema)


def read_sas_transport(
    content: bytes, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Read a SAS transport file (.xpt) that contains one data set."""
    import pyreadstat

    is_truncated = len(content) % _TRANSPORT_RECORD_BYTES != 0
    if is_truncated or content.count(_TRANSPORT_MEMBER_HEADER) > 1:
        raise ValueError("It is truncated, or holds several data sets. Export one data set again.")
    table, metadata = _parse_content(pyreadstat.read_xport, content, schema.encoding)
    return _decode_columns(table, metadata, _SAS_TIME_ENCODINGS, required_columns, schema)


def read_spss(content: bytes, required_columns: Sequence[Hashable], schema: Schema) -> pd.DataFrame:
    """Read an SPSS file, which declares its text encoding."""
    import pyreadstat

    table, metadata = _parse_content(pyreadstat.read_sav, content, encoding=None)
    return _decode_columns(table, metadata, _SPSS_TIME_ENCODINGS, required_columns, schema)


def read_stata(
    content: bytes, required_columns: Sequence[Hashable], schema: Schema
) -> pd.DataFrame:
    """Read a Stata file, which declares its text encoding."""
    import pyreadstat

    table, metadata = _parse_content(pyreadstat.read_dta, content, encoding=None)
    return _decode_columns(table, metadata, _STATA_TIME_ENCODINGS, required_columns, schema)


def _parse_content(
    pyreadstat_reader: Callable[..., tuple[pd.DataFrame, "metadata_container"]],
    content: bytes,
    encoding: str | None,
) -> tuple[pd.DataFrame, "metadata_container"]:
    import pyreadstat

    if encoding:
        encoding = codecs.lookup(encoding).name
    try:
        return pyreadstat_reader(
            io.BytesIO(content), encoding=encoding, disable_datetime_conversion=True
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(f"{error}. Check its type and encoding=, or export it again.") from None


def _decode_columns(
    table: pd.DataFrame,
    metadata: "metadata_container",
    time_encodings: Mapping[str, _TimeEncoding],
    required_columns: Sequence[Hashable],
    schema: Schema,
) -> pd.DataFrame:
    """Apply the storage types, value labels and time formats that ``metadata`` declares."""
    storage_types = metadata.readstat_variable_types
    float32_types = {name: np.float32 for name in storage_types if storage_types[name] == "float"}
    table = to_dataframe(table).infer_objects().astype(float32_types)
    key_columns = [required_columns[0], schema.groups, *to_list(schema.variable)]
    schema_names = match_columns(table, [*key_columns, schema.time])
    for name, schema_name in zip(table, schema_names, strict=True):
        is_key = schema_name in key_columns
        missing_numbers = np.empty(0) if is_key else get_missing_numbers(schema.missing)
        column = table[name].mask(table[name].isin(missing_numbers))
        if name in metadata.variable_value_labels and schema_name != schema.time:
            labels = metadata.variable_value_labels[name]
            table[name] = _apply_value_labels(column, labels, is_key, schema)
        display_format = metadata.original_variable_types[name] or ""
        for pattern, time_encoding in time_encodings.items():
            if re.fullmatch(rf"({pattern})[\d.]*", display_format):
                table[name] = _decode_times(column, time_encoding)
    return _drop_saved_index(table, required_columns)


def _apply_value_labels(
    column: pd.Series, labels: Mapping[float | int, str], is_key: bool, schema: Schema
) -> pd.Series:
    """Replace codes by their labels, unless the column is numeric or distinct keys would merge."""
    labelled_column = column.map(labels).astype("category")
    # Labels for only some values, such as "full marks" for 30, annotate a numeric variable.
    is_partly_labelled = labelled_column.count() < column.count()
    if is_partly_labelled or schema.match_names([column.name], schema.numeric)[0]:
        return column
    if is_key and labelled_column.nunique() < column.nunique():
        return column
    return labelled_column


def _decode_times(
    column: pd.Series, encoding: _TimeEncoding
) -> NDArray[np.datetime64] | NDArray[np.timedelta64]:
    offsets = np.round(column.to_numpy(float) * encoding.scale)
    durations = offsets.astype(f"timedelta64[{encoding.unit}]")
    if encoding.origin is None:
        return durations
    return (np.datetime64(encoding.origin) + durations).astype("datetime64[us]")


def _drop_saved_index(table: pd.DataFrame, required_columns: Sequence[Hashable]) -> pd.DataFrame:
    """Drop the row numbers that pandas writes as a first column named "index"."""
    has_saved_index = table.columns[0] == "index" and table["index"].is_unique
    if has_saved_index and "index" not in required_columns:
        return table.drop(columns="index")
    return table
