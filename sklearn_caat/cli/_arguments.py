"""The subcommands and their options. This module imports only the standard library."""

import csv
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sklearn_caat import __version__


class FileArgument(NamedTuple):
    """A positional argument, written as ``file``, ``table=file`` or ``table=``."""

    table_name: str  # empty for ``file``
    path: Path | None  # None for ``table=``, which omits that table


def split_names(text: str) -> list[str]:
    """Split comma-separated names. A name in double quotes may contain a comma."""
    fields = next(csv.reader([text]), [])
    return [field.strip() for field in fields if field.strip()]


def format_option(parameter_name: str) -> str:
    """Return the option for a Python parameter, such as ``--time-unit`` for ``time_unit``."""
    return "--" + parameter_name.replace("_", "-")


def get_first_path(args: Namespace) -> Path:
    """Return the first file argument as one path, even if it contains ``=``."""
    table_name, path = args.files[0]
    if table_name:
        return Path(f"{table_name}={path or ''}")
    return Path(path or "=")


def _parse_file_argument(text: str) -> FileArgument:
    if "=" not in text or Path(text).exists():
        return FileArgument("", Path(text))
    table_name, _, path = text.partition("=")
    return FileArgument(table_name, Path(path) if path else None)


_HORIZON_HELP = "for survival analysis, the time horizon of the risk"
_NAME_LIST: dict[str, Any] = {"type": split_names, "action": "extend"}

# Each key is a parameter of `Cohort.read`. A model file stores their values, for new records.
READ_OPTIONS: dict[str, dict[str, Any]] = {
    "subject": {"metavar": "COL", "help": "the column of subject ids"},
    "time": {"metavar": "COL", "help": "the column of times: numbers, dates or durations"},
    "variable": {
        "metavar": "COLS",
        "help": "in a long table, the column(s) of variable names",
        **_NAME_LIST,
    },
    "value": {"metavar": "COL", "help": "in a long table, the column of values"},
    "static": {
        "metavar": "FILE|COLS",
        "help": "static covariates, known at baseline: a file, or columns a,b",
        "type": str.strip,
    },
    "static_subject": {
        "metavar": "COL",
        "help": "the static file's column of ids (default: as --subject)",
    },
    "drop": {
        "metavar": "NAMES",
        "help": "columns or variables to exclude, such as outcomes",
        **_NAME_LIST,
    },
    "numeric": {"metavar": "NAMES", "help": "variables to read as numeric", **_NAME_LIST},
    "text": {"metavar": "NAMES", "help": "variables to read as free text", **_NAME_LIST},
    "categorical": {"metavar": "NAMES", "help": "variables to read as categorical", **_NAME_LIST},
    "missing": {
        "metavar": "VALUES",
        "help": "codes for a missing value, as in --missing=-999,unk",
        **_NAME_LIST,
    },
    "case_sensitive": {
        "help": "distinguish upper and lower case in names and categories",
        "action": "store_true",
        "default": None,
    },
    "groups": {"metavar": "COL", "help": "the column of patient ids, if subjects are stays"},
    "time_unit": {"metavar": "UNIT", "help": "the unit of numeric times, such as h or D"},
    "time_format": {"metavar": "FORMAT", "help": "the format of dates, such as %%d/%%m/%%Y"},
    "time_zone": {
        "metavar": "ZONE",
        "help": "the time zone of times without a UTC offset, such as Europe/Paris",
    },
    "sheet": {"metavar": "NAME", "help": "the worksheet, if several have the columns"},
    "encoding": {"metavar": "NAME", "help": "the text encoding (default: UTF-8)"},
    "decimal": {"metavar": "MARK", "help": "the decimal mark, . or , (default: inferred)"},
}


class _OneLineErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sklearn-caat: error: {message}. See '{self.prog} --help'.\n")


def make_parser() -> ArgumentParser:
    parser = _OneLineErrorParser(
        prog="sklearn-caat", description="Embed irregular health records, and predict from them."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = [
        ("demo", "predict mortality from embeddings, end to end", _add_demo_options),
        ("fit", "pre-train an embedder on records, without labels", _add_fit_options),
        ("embed", "write an embedding vector for each subject", _add_embed_options),
        (
            "train",
            "fit a predictor to your labels, and evaluate it on held-out patients",
            _add_train_options,
        ),
        ("predict", "write each subject's risk", _add_predict_options),
        ("compare", "score embeddings against baselines on your labels", _add_compare_options),
    ]
    for name, summary, add_options in commands:
        add_options(
            subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        )
    return parser


def _add_demo_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--physionet",
        action="store_true",
        help="use 8,000 real ICU stays of PhysioNet 2012 (downloaded if necessary)",
    )
    parser.add_argument(
        "--data-home",
        metavar="DIR",
        help="the directory that contains physionet2012/ (default: $SKLEARN_CAAT_DATA)",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="IMAGE",
        default="demo.png",
        help="the figure to write (default: %(default)s)",
    )


def _add_fit_options(parser: ArgumentParser) -> None:
    _add_record_options(parser)
    _add_window_options(parser)
    _add_model_output_option(parser)
    _add_pretraining_options(parser)
    _add_device_option(parser)


def _add_embed_options(parser: ArgumentParser) -> None:
    _add_inference_options(parser, "fit", "use all events, even if the model has a window")
    parser.add_argument("--steps", action="store_true", help="write a row for each time step")


def _add_train_options(parser: ArgumentParser) -> None:
    _add_supervised_options(parser)
    _add_model_output_option(parser)
    _add_device_option(parser)
    group = parser.add_argument_group("evaluation options")
    group.add_argument("--report", metavar="HTML", type=Path, help="an .html file to write")
    group.add_argument(
        "--test-size",
        metavar="FRACTION",
        type=float,
        help="of patients to test on (default: the MEDS split held_out, or 0.2; 0 for none)",
    )
    group.add_argument(
        "--by", metavar="NAMES", help="static covariates that define subgroups", **_NAME_LIST
    )
    group.add_argument(
        "--threshold", metavar="PROBABILITY", type=float, help="the decision threshold"
    )
    group.add_argument("--horizon", metavar="TIME", type=float, help=_HORIZON_HELP)


def _add_predict_options(parser: ArgumentParser) -> None:
    _add_inference_options(parser, "train", "use all events; an error if the model has a window")
    parser.add_argument(
        "--positive",
        metavar="VALUE",
        help="of two classes, the one whose probability is written (default: the model's outcome)",
    )
    parser.add_argument("--horizon", metavar="TIME", type=float, help=_HORIZON_HELP)


def _add_compare_options(parser: ArgumentParser) -> None:
    _add_supervised_options(parser)
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="also write the scores")
    parser.add_argument("--jobs", metavar="N", type=int, help="parallel processes (default: 1)")


def _add_supervised_options(parser: ArgumentParser) -> None:
    """Add the options that ``train`` and ``compare`` have in common."""
    _add_record_options(parser)
    parser.add_argument(
        "--labels", metavar="FILE", type=Path, required=True, help="a table with the subject column"
    )
    parser.add_argument("--label", metavar="COL", help="its column to predict, if it has several")
    parser.add_argument(
        "--kind",
        choices=["classes", "number"],
        help="classification or regression (default: classes, for text or up to ten integers)",
    )
    parser.add_argument(
        "--positive", metavar="VALUE", help="the positive class, or the code of the event"
    )
    parser.add_argument(
        "--label-missing", metavar="VALUES", help="codes for a missing label", **_NAME_LIST
    )
    parser.add_argument(
        "--allow-separation",
        metavar="NAMES",
        help="static covariates known at the prediction time, however well they predict",
        **_NAME_LIST,
    )
    parser.add_argument(
        "--duration",
        metavar="COL",
        help="for survival analysis, its column of times until the event or censoring",
    )
    _add_window_options(
        parser, "use all events, if none can reveal the outcome", with_prediction_time=True
    )
    _add_pretraining_options(parser)


def _add_inference_options(
    parser: ArgumentParser, fit_command: str, whole_record_help: str
) -> None:
    """Add the options that ``embed`` and ``predict`` have in common."""
    parser.add_argument("model", metavar="MODEL", type=Path, help=f"a file from {fit_command}")
    _add_record_options(parser, f"By default, those passed to {fit_command}.")
    _add_window_options(parser, whole_record_help)
    parser.add_argument(
        "--at",
        metavar="FILE",
        type=Path,
        help="a table of subjects and their prediction_time, with a row of output for each",
    )
    parser.add_argument("--prediction-time", metavar="COL", help="that column, if named otherwise")
    parser.add_argument(
        "--recode",
        metavar="FILE",
        type=Path,
        help="a table that maps names and units onto the model's: variable, to, factor, offset",
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", type=Path, required=True, help="a .csv or .parquet file"
    )
    _add_device_option(parser)


def _add_record_options(parser: ArgumentParser, read_options_help: str | None = None) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        type=_parse_file_argument,
        help="a table, a MEDS directory or a directory from Cohort.convert; or several tables",
    )
    parser.add_argument(
        "--tables",
        metavar="TOML",
        type=Path,
        help="for several tables: a section of read options for each",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    parser.add_argument(
        "--split",
        metavar="NAMES",
        help="MEDS splits (default: train for fit, else all); held_out is fitted only if named",
        **_NAME_LIST,
    )
    group = parser.add_argument_group("read options", read_options_help)
    for name, settings in READ_OPTIONS.items():
        group.add_argument(format_option(name), **settings)


def _add_window_options(
    parser: ArgumentParser, whole_record_help: str | None = None, with_prediction_time: bool = False
) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--first",
        metavar="DURATION",
        help="the observation window after each subject's first event, such as 24h",
    )
    if whole_record_help:
        group.add_argument("--whole-record", action="store_true", help=whole_record_help)
    if with_prediction_time:
        group.add_argument(
            "--prediction-time",
            metavar="COL",
            help="its column of prediction times (default: prediction_time, if present)",
        )


def _add_pretraining_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--epochs", metavar="N", type=int, help="pre-training epochs (default: by cohort size)"
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="the random seed (default: 0)"
    )


def _add_model_output_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="MODEL", type=Path, required=True, help="the file to write"
    )


def _add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="NAME",
        default="auto",
        help="cpu, cuda or mps (default: a GPU if there is one)",
    )
