import pandas as pd
import pytest

from sklearn_caat.datasets import _mimic3 as mimic3
from sklearn_caat.datasets import _mimic3_benchmark as mimic3_benchmark
from sklearn_caat.datasets import read_mimic3, read_mimic3_benchmark
from sklearn_caat.datasets._mimic3 import CATEGORICAL_ITEMS, CONTINUOUS_ITEMS
from tests.support.records import list_events

EYES, MOTOR, VERBAL = (
    f"Glascow coma scale {part}" for part in ("eye opening", "motor response", "verbal response")
)
NOTE = 'Calm, "settled".\nSleeping.'


def hour_to_time(hour):
    return pd.Timestamp("2150-01-01") + pd.Timedelta(hours=hour)


TABLES = {
    "PATIENTS": (
        "subject_id dob gender",
        [
            (1, hour_to_time(-40 * 8766), "F"),
            (2, pd.Timestamp("1850-01-01"), "M"),
            (3, hour_to_time(-24), "M"),
        ],
    ),
    "ADMISSIONS": (
        "hadm_id deathtime hospital_expire_flag",
        [(10, hour_to_time(900), 1), (20, None, 0), (21, hour_to_time(1040), 1), (30, None, 0)],
    ),
    "ICUSTAYS": (
        "icustay_id subject_id hadm_id intime outtime",
        [
            (100, 1, 10, hour_to_time(0), hour_to_time(168)),
            (101, 1, 10, hour_to_time(200), hour_to_time(400)),
            (102, 1, 10, hour_to_time(500), hour_to_time(547)),  # too short
            (200, 2, 20, hour_to_time(0), hour_to_time(48)),  # nothing measured
            (201, 2, 21, hour_to_time(1000), hour_to_time(1050)),  # dead by hour 48
            (300, 3, 30, hour_to_time(0), hour_to_time(100)),  # newborn
        ],
    ),
    "CHARTEVENTS": (
        "subject_id itemid charttime value valuenum error",
        [
            (1, 211, hour_to_time(-1), "1", 1, 0),
            (1, 211, hour_to_time(0), "80", 80, None),
            (1, 220045, hour_to_time(1), "999", 999, 1),
            (1, 678, hour_to_time(2), "98.6", 98.6, 0),
            (1, 223762, hour_to_time(3), "38", 38, 0),
            (1, 226531, hour_to_time(4), "200", 200, 0),
            (1, 920, hour_to_time(5), "70", 70, 0),
            (1, 223835, hour_to_time(6), "40", 40, 0),
            (1, 190, hour_to_time(7), ".5", 0.5, 0),
            (1, 220739, hour_to_time(8), "None", 1, 0),
            (1, 723, hour_to_time(9), "1.0 ET/Trach", 1, 0),
            (1, 115, hour_to_time(10), "Abnormal >3 secs", None, 0),
            (1, 211, hour_to_time(11), None, None, 0),
            (1, 999, hour_to_time(12), "5", 5, 0),
            (1, 220045, hour_to_time(48), "90", 90, 0),
            (1, 211, hour_to_time(49), "95", 95, 0),
            (1, 454, hour_to_time(201), "6 Obeys Commands", 6, 0),
            (3, 211, hour_to_time(1), "150", 150, 0),
        ],
    ),
    "LABEVENTS": (
        "subject_id itemid charttime value valuenum",
        [(1, 50931, hour_to_time(202), ">500", None), (1, 51491, hour_to_time(203), "5", 5)],
    ),
    "NOTEEVENTS": (
        "subject_id charttime category iserror text",
        [
            (1, hour_to_time(204), "Nursing", None, NOTE),
            (1, hour_to_time(205), "Nursing", 1, "Wrong patient."),
            (1, hour_to_time(206), "Discharge summary", None, "Died."),
            (1, None, "Echo", None, "No time."),
            (1, hour_to_time(249), "Nursing", None, "Too late."),
        ],
    ),
}


def write_tables(directory, convert_case=str.upper, suffix=".csv", **overrides):
    for name, (columns, rows) in (TABLES | overrides).items():
        table = pd.DataFrame(rows, columns=convert_case(columns).split())
        table.to_csv(directory / f"{name}{suffix}", index=False)
    return directory


@pytest.mark.parametrize(
    ("convert_case", "suffix", "block_bytes"),
    [(str.upper, ".csv", 128), (str.lower, ".csv.gz", 2**20)],
)
def test_raw_tables_give_expected_stays_and_events(
    tmp_path, monkeypatch, convert_case, suffix, block_bytes
):
    monkeypatch.setattr(mimic3, "_BLOCK_BYTES", block_bytes)
    icu = read_mimic3(write_tables(tmp_path, convert_case, suffix))
    X = icu.data
    assert (X.subjects.tolist(), X.groups.tolist()) == ([100, 101, 200], [1, 1, 2])
    assert X.modalities == ["categorical", "continuous", "notes"]
    assert icu.outcomes.index.equals(X.index)
    assert icu.outcomes.index.name == "icustay_id"
    assert icu.outcomes[["mortality", "long_stay"]].to_numpy().tolist() == [[1, 0], [1, 1], [0, 0]]
    assert list_events(X, 0) == [
        (0, "Heart Rate", 80),
        (2, "Temperature", 37),
        (3, "Temperature", 38),
        (4, "Weight", 90.7185),
        (5, "Height", 177.8),
        (6, "Fraction inspired oxygen", 0.4),
        (7, "Fraction inspired oxygen", 0.5),
        (8, EYES, 1),
        (9, VERBAL, 0),
        (10, "Capillary refill rate", 1),
        (48, "Heart Rate", 90),
    ]
    assert list_events(X, 1) == [(1, MOTOR, 6), (2, "Glucose", 500), (4, "Note", NOTE)]
    assert list_events(X, 2) == []


def test_hours_and_demographics_options_apply(tmp_path):
    X = read_mimic3(write_tables(tmp_path), hours=None, notes=False, demographics=True).data
    assert X.subjects.tolist() == [100, 101, 102, 200, 201]
    assert list_events(X, 0)[-1] == (49, "Heart Rate", 95)
    assert list_events(X, 3) == [(None, "Age", 90), (None, "Gender", "M")]
    assert read_mimic3(tmp_path, hours=0.5).data.lengths.tolist() == [1, 0, 0, 0, 0]


def test_invalid_tables_raise_or_warn(tmp_path):
    columns = TABLES["CHARTEVENTS"][0]
    write_tables(tmp_path, CHARTEVENTS=(columns, [(1, 211, hour_to_time(1), "None", None, 0)]))
    with pytest.warns(UserWarning, match="1 in 'Heart Rate'"):
        read_mimic3(tmp_path)
    for hours in (0, "48h", 1000):
        with pytest.raises(ValueError, match="hours"):
            read_mimic3(tmp_path, hours=hours)
    write_tables(tmp_path, LABEVENTS=("subject_id itemid", []))
    with pytest.raises(ValueError, match=r"LABEVENTS.csv has no column CHARTTIME"):
        read_mimic3(tmp_path)
    write_tables(tmp_path)
    with (tmp_path / "NOTEEVENTS.csv").open("a") as file:
        file.write("1,private words\n")
    with pytest.raises(ValueError, match=r"NOTEEVENTS.csv is damaged") as error:
        read_mimic3(tmp_path)
    assert "private" not in str(error.value)
    (tmp_path / "NOTEEVENTS.csv").unlink()
    with pytest.raises(FileNotFoundError, match="notes=False"):
        read_mimic3(tmp_path)


def test_real_demo_matches_raw_tables(data_home):
    directory = data_home / "mimic3_demo"
    with pytest.warns(UserWarning, match="cannot be read"):
        icu = read_mimic3(directory)
    X = icu.data
    assert sorted(X.describe().index) == sorted([*CATEGORICAL_ITEMS, *CONTINUOUS_ITEMS])
    stays = pd.read_csv(
        directory / "ICUSTAYS.csv.gz", index_col="icustay_id", parse_dates=["intime"]
    )
    assert len(X) == (stays["los"] >= 2).sum() - 2  # one is 17, and one dead by hour 48
    assert X.groups.tolist() == X.align(stays["subject_id"]).tolist()
    assert (icu.outcomes["length_of_stay"] - X.align(stays["los"])).abs().max() < 1e-3

    columns = ["icustay_id", "itemid", "charttime", "valuenum", "error"]
    chart = pd.read_csv(directory / "CHARTEVENTS.csv.gz", usecols=columns)
    chart = chart[chart["itemid"].isin([211, 220045]) & chart["error"].ne(1)]
    for sample in range(0, len(X), 10):
        stay = X.subjects[sample]
        rows = chart[chart["icustay_id"] == stay].dropna(subset="valuenum")
        seconds = (pd.to_datetime(rows["charttime"]) - stays["intime"][stay]).dt.total_seconds()
        expected = {
            (second, value)
            for second, value in zip(seconds, rows["valuenum"], strict=True)
            if 0 <= second <= 48 * 3600
        }
        rates = [(hour, v) for hour, name, v in list_events(X, sample) if name == "Heart Rate"]
        assert {(round(hour * 3600), v) for hour, v in rates} == expected


FIRST, SECOND, OTHER = (f"{s}_episode{n}_timeseries.csv" for s, n in [(1, 1), (1, 2), (2, 1)])
SERIES = {
    f"train/{FIRST}": [
        {"Hours": 0.5, EYES: "None", "Heart Rate": "86.0", "Fraction inspired oxygen": 0.005},
        {"Hours": 5.0000004, EYES: "4 Spontaneously", "Fraction inspired oxygen": 0.4},
        {"Hours": 5.01, VERBAL: "No Response-ETT", "Glascow coma scale total": "15.0"},
    ],
    f"train/{SECOND}": [{"Hours": 1, EYES: "Spontaneously"}],
    f"test/{OTHER}": [],
}


def write_task(directory, header, train, test):
    for name, rows in {"train": train, "test": test}.items():
        (directory / name).mkdir()
        (directory / name / "listfile.csv").write_text("\n".join([header, *rows]))
    for name, rows in SERIES.items():
        table = pd.DataFrame(
            rows, columns=["Hours", *sorted([*CATEGORICAL_ITEMS, *CONTINUOUS_ITEMS])]
        )
        table.to_csv(directory / name, index=False)
    return directory


@pytest.fixture
def mortality(tmp_path):
    return write_task(tmp_path, "stay,y_true", [f"{SECOND},1", f"{FIRST},0"], [f"{OTHER},0"])


@pytest.mark.parametrize("files_per_batch", [1, 100])
def test_benchmark_mortality_task_gives_expected_events(mortality, monkeypatch, files_per_batch):
    monkeypatch.setattr(mimic3_benchmark, "_FILES_PER_BATCH", files_per_batch)
    (mortality / "val_listfile.csv").write_text(f"stay,y_true\n{FIRST},0\n")
    task = read_mimic3_benchmark(mortality)
    assert task.outcomes.reset_index().to_numpy().tolist() == [
        [SECOND, 1, "train"],
        [FIRST, 0, "val"],
        [OTHER, 0, "test"],
    ]
    assert task.outcomes.index.name == "stay"
    assert task.data.groups.tolist() == [1, 1, 2]
    assert list_events(task.data, 0) == [(1, EYES, 4)]
    assert list_events(task.data, 1) == [
        (0.5, "Fraction inspired oxygen", 0.5),
        (0.5, EYES, 1),
        (0.5, "Heart Rate", 86),
        (5, "Fraction inspired oxygen", 0.4),
        (5, EYES, 4),
        (5.01, "Glascow coma scale total", 15),
        (5.01, VERBAL, 0),
    ]
    assert list_events(task.data, 2) == []


def test_benchmark_hourly_samples_see_only_their_past(tmp_path):
    rows = [f"{FIRST},6.000000,1.5", f"{FIRST},5.000000,2.5"]
    task = read_mimic3_benchmark(write_task(tmp_path, "stay,period_length,y_true", rows, []))
    assert task.outcomes["y_true"].to_dict() == {(FIRST, 6): 1.5, (FIRST, 5): 2.5}
    assert all(task.outcomes.index.names)
    assert task.data.lengths.tolist() == [3, 2]


def test_benchmark_root_adds_notes_and_stay_lengths(mortality):
    write_tables(mortality, all_stays=(TABLES["ICUSTAYS"][0], TABLES["ICUSTAYS"][1][::-1]))
    task = read_mimic3_benchmark(mortality, root=mortality, notes=mortality / "NOTEEVENTS.csv")
    assert list_events(task.data, 0) == [(1, EYES, 4), (4, "Note", NOTE)]
    assert task.outcomes["long_stay"].tolist() == [1, 0, 0]


def test_invalid_benchmark_directories_raise(mortality):
    with pytest.raises(ValueError, match="needs root="):
        read_mimic3_benchmark(mortality, notes="NOTEEVENTS.csv")
    with pytest.raises(FileNotFoundError, match="directory of one task"):
        read_mimic3_benchmark(mortality / "train")
    (mortality / "test" / OTHER).write_text("Hours,Pulse\n1,2\n")
    with pytest.raises(ValueError, match="same columns"):
        read_mimic3_benchmark(mortality)
    (mortality / "test" / OTHER).unlink()
    with pytest.raises(FileNotFoundError, match="not beside them"):
        read_mimic3_benchmark(mortality)
    (mortality / "test" / "listfile.csv").write_text("stay,y_true\nother.csv,0\n")
    with pytest.raises(ValueError, match="1 stay"):
        read_mimic3_benchmark(mortality)
