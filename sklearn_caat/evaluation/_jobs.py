"""Parallel jobs whose warnings are issued once, by the caller, instead of by every worker."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sklearn.utils.parallel import delayed
from tqdm.auto import tqdm

type Job = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]  # joblib's format


class _RecordedWarning(NamedTuple):
    message: str
    category: type[Warning]
    filename: str
    line_number: int


def make_job(function: Callable[..., object], *arguments: object) -> Job:
    """Delay a call. Its result must be read with `ResultCollector.iter_results`."""
    return delayed(_call_and_record_warnings)(function, *arguments)


def _call_and_record_warnings[T](
    function: Callable[..., T], *arguments: object
) -> tuple[T, list[_RecordedWarning]]:
    with warnings.catch_warnings(record=True) as records:
        result = function(*arguments)
    return result, [
        _RecordedWarning(str(record.message), record.category, record.filename, record.lineno)
        for record in records
    ]


class ResultCollector:
    """Receives the outputs of jobs, advances a progress bar, and issues each warning once."""

    def __init__(self, progress_bar: tqdm) -> None:
        self._progress_bar = progress_bar
        self._issued_warnings: set[_RecordedWarning] = set()

    def iter_results[T](self, outputs: Iterable[tuple[T, list[_RecordedWarning]]]) -> Iterator[T]:
        for result, recorded_warnings in outputs:
            for warning in recorded_warnings:
                if warning not in self._issued_warnings:
                    self._issued_warnings.add(warning)
                    warnings.warn_explicit(*warning)
            self._progress_bar.update()
            yield result
