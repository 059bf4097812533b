"""The TOML file of --tables, which has a section of read options for each of several tables."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from sklearn_caat._records import format_names, normalize_name, to_list
from sklearn_caat.cli._arguments import READ_OPTIONS, FileArgument
from sklearn_caat.cli._read_options import ReadOptions, merge_options

type TableConfig = dict[str, ReadOptions]  # by table name

_NAME_LIST_OPTIONS = "drop", "static", "numeric", "categorical", "text"
_LIST_OPTIONS = (*_NAME_LIST_OPTIONS, "missing", "variable")
_PER_TABLE_OPTIONS = (*_NAME_LIST_OPTIONS, "groups")
_NON_STRING_TYPES = {"case_sensitive": (bool,), "missing": (str, int, float)}


def read_table_config(path: Path) -> TableConfig:
    """Return the options of each section. Top-level options are the defaults of all sections."""
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}. Put names in quotes.") from None
    defaults = {name: value for name, value in document.items() if not isinstance(value, dict)}
    check_common_options(defaults)
    sections = {name: value for name, value in document.items() if isinstance(value, dict)}
    if not sections:
        raise ValueError(f"{path} has no section. Add one for each table, such as [labs].")
    return {
        name: _parse_section(merge_options(defaults, section), f"[{name}] of {path}")
        for name, section in sections.items()
    }


def _parse_section(options: ReadOptions, location: str) -> ReadOptions:
    unknown_names = sorted(options.keys() - READ_OPTIONS.keys())
    if unknown_names:
        raise ValueError(
            f"{location} has no option {unknown_names[0]!r}. "
            f"Choose from {format_names(READ_OPTIONS, 30)}."
        )
    parsed = dict(options)
    for name, value in options.items():
        if not _has_valid_type(name, value):
            raise ValueError(
                f"{location} cannot have {name} = {value!r}. Write one value as "
                '"name", several as ["a", "b"], and case_sensitive as true or false.'
            )
        # So static is never a path: a file of static covariates is a separate table.
        if name in _LIST_OPTIONS and name != "variable":
            parsed[name] = to_list(value)
    return parsed


def _has_valid_type(option_name: str, value: object) -> bool:
    valid_types = _NON_STRING_TYPES.get(option_name, (str,))
    items = value if isinstance(value, list) and option_name in _LIST_OPTIONS else [value]
    return all(type(item) in valid_types for item in items)  # isinstance takes a bool for an int


def check_common_options(options: ReadOptions) -> None:
    """Raise if an option that is set for all tables names the columns of one."""
    for name in options:
        if name in _PER_TABLE_OPTIONS:
            raise ValueError(
                f"With several tables, {name} belongs in the section of its table. "
                "Put it there, and pass that file as --tables."
            )


def group_files_by_table(
    config: TableConfig, files: Iterable[FileArgument]
) -> dict[str, list[Path]]:
    """Return the paths of each table that is not omitted, in the order of ``config``."""
    paths_by_table: dict[str, list[Path]] = {}
    for file in files:
        paths = paths_by_table.setdefault(_find_table_name(config, file), [])
        if file.path:
            paths.append(file.path)
    absent_names = [name for name in config if name not in paths_by_table]
    if absent_names:
        raise ValueError(
            f"There is no file for {format_names(absent_names)}. Pass {absent_names[0]}=FILE, or "
            f"{absent_names[0]}= alone to omit the table."
        )
    return {name: paths_by_table[name] for name in config if paths_by_table[name]}


def _find_table_name(config: TableConfig, file: FileArgument) -> str:
    """Return the table in ``table=file``, or else the one whose name the file name contains."""
    keys = {name: normalize_name(name) for name in config}
    if file.table_name:
        matches = [name for name in config if keys[name] == normalize_name(file.table_name)]
    else:
        file_name = normalize_name(file.path.name if file.path else "")
        matches = [name for name in config if keys[name] in file_name]
    # "microlabs.csv" belongs to [microlabs], although it contains "labs" too.
    longest_matches = [
        name
        for name in matches
        if not any(name != other and keys[name] in keys[other] for other in matches)
    ]
    if len(longest_matches) != 1:
        raise ValueError(
            f"Specify which of the tables {format_names(config)} {file.path} is, as in "
            f"{next(iter(config))}={file.path}."
        )
    return longest_matches[0]
