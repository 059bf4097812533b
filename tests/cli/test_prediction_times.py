"""A prediction time in --labels or --at includes its whole day only if it has no time of day."""

import pandas as pd
import pytest

from sklearn_caat import Cohort
from sklearn_caat.cli._arguments import make_parser
from sklearn_caat.cli._labels import make_labelled_samples, read_labels
from sklearn_caat.cli._samples import apply_at_option

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def X():
    events = pd.DataFrame({"id": [1, 1, 2, 2, 3, 3]})
    events["t"] = ["2024-03-01", "2024-03-02"] * 3
    events["code"] = ["saline", "morphine"] * 3
    return Cohort.from_long(events, subject="id", time="t", variable="code")


def parse_arguments(path, cutoff, options):
    path.write_text(f"id,prediction_time,y\n1,{cutoff},0\n2,{cutoff},1\n")
    args = make_parser().parse_args(["train", "x.csv", "-o", "model", f"--labels={path}", *options])
    args.at = path
    return args


@pytest.mark.parametrize(
    ("cutoff", "options", "expected"),
    [
        ("2024-03-02 00:00", [], 1),
        ("02.03.2024 00:00", ["--time-format=%d.%m.%Y %H:%M"], 1),
        ("02.03.2024", ["--time-format=%d.%m.%Y"], 2),
        ("2024-03-02", [], 2),
    ],
)
def test_midnight_excludes_its_day_and_a_date_includes_it(X, cutoff, options, expected, tmp_path):
    args = parse_arguments(tmp_path / "labels.csv", cutoff, options)
    samples, _ = make_labelled_samples(X, read_labels(args, "id"))
    assert samples.lengths.tolist() == [expected, expected, 2]
    assert apply_at_option(X, args).lengths.tolist() == [expected, expected]


def test_invalid_time_error_names_the_column(X, tmp_path):
    with pytest.raises(ValueError, match="prediction_time has no time in 2 row"):
        apply_at_option(X, parse_arguments(tmp_path / "at.csv", "", []))
