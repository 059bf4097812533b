"""Messages on standard error, with Python parameters translated to command-line options.

The library's errors and warnings suggest a fix in Python syntax. This is the only module that
rewrites their text:

==============================  ==========================
``drop=``                       ``--drop``
``time_unit='h'``               ``--time-unit 'h'``
``static=['a', 'b']``           ``--static 'a,b'``
``pos_label=``                  ``--positive``
``X.allow_separation(['a'])``   ``--allow-separation 'a'``
==============================  ==========================
"""

import re
import sys
from argparse import Namespace

from sklearn_caat.cli._arguments import READ_OPTIONS, format_option

_STRING_LITERAL = "'([^']*)'"
_LIST_LITERAL = r"\[[^]]*\]"
_PARAMETER_NAMES = "|".join([*READ_OPTIONS, "split"])
_KEYWORD_ARGUMENT = re.compile(
    rf"\b(?P<name>{_PARAMETER_NAMES})=(?P<value>{_LIST_LITERAL}|{_STRING_LITERAL}|True)?"
)
_SEPARATION_CALL = re.compile(rf"X\.allow_separation\((?P<names>(?:{_STRING_LITERAL}|[^')])*)\)")


def print_status(args: Namespace, message: str) -> None:
    """Print a progress message, unless --quiet is set."""
    if not args.quiet:
        print(message, file=sys.stderr)


def print_diagnostic(level: str, message: str) -> None:
    """Print an error or a warning on one line."""
    line = " ".join(_translate_parameters_to_options(message).split())
    print(f"sklearn-caat: {level}: {line}", file=sys.stderr)


def _translate_parameters_to_options(message: str) -> str:
    message = _SEPARATION_CALL.sub(_translate_separation_call, message)
    message = message.replace("pos_label=", "--positive ")
    return _KEYWORD_ARGUMENT.sub(_translate_keyword_argument, message)


def _translate_separation_call(match: re.Match[str]) -> str:
    return f"--allow-separation {_format_name_list(match['names'])}"


def _translate_keyword_argument(match: re.Match[str]) -> str:
    option = format_option(match["name"])
    value = match["value"] or ""
    if value.startswith("["):
        return f"{option} {_format_name_list(value)}"
    if value.startswith("'"):
        return f"{option} {value}"
    return option


def _format_name_list(python_source: str) -> str:
    """Join the string literals of ``python_source`` into one argument that `split_names` parses."""
    names = re.findall(_STRING_LITERAL, python_source)
    return repr(",".join(f'"{name}"' if "," in name else name for name in names))
