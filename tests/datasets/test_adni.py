import numpy as np
import pandas as pd
import pytest

from sklearn_caat.datasets import read_adnimerge
from tests.support.records import list_events

COGNITIVE = (
    "CDRSB ADAS11 ADAS13 ADASQ4 MMSE RAVLT_immediate RAVLT_learning RAVLT_forgetting "
    "RAVLT_perc_forgetting LDELTOTAL TRABSCOR FAQ"
)
MRI = "Ventricles Hippocampus WholeBrain Entorhinal Fusiform MidTemp ICV"
FEATURES = f"{COGNITIVE} {MRI}".split()
VISITS = [
    (1, "2019-01-01", "MCI to Dementia"),
    (1, "2010-01-01", "MCI"),
    (1, "2011-01-01", None),
    (1, "2020-01-01", None),  # after the last diagnosis
    (2, "2010-01-01", "NL"),
    (2, "2012-01-01", "CN"),
    (3, "2010-01-01", "MCI"),  # no earlier visit
    (4, "2010-01-01", "CN"),
    (4, "2010-07-01", "NL to MCI"),
]


@pytest.fixture
def visits():
    table = pd.DataFrame(VISITS, columns=["RID", "EXAMDATE", "DX"])
    table[FEATURES] = -np.arange(len(table))[:, None] - np.zeros(len(FEATURES))
    static = {"AGE": 70, "PTGENDER": "Male", "PTEDUCAT": 12, "PTETHCAT": "A", "PTRACCAT": "B"}
    return table.assign(**static, APOE4=1, DX_bl="LMCI", ABETA=">1700")


@pytest.fixture
def read_visits(tmp_path):
    def write_and_read(table, na_rep="", **options):
        table.to_csv(tmp_path / "ADNIMERGE.csv", index=False, na_rep=na_rep)
        return read_adnimerge(tmp_path / "ADNIMERGE.csv", **options)

    return write_and_read


@pytest.mark.parametrize(("separator", "missing"), [("_", ""), (".", "NA")])
def test_label_is_last_diagnosis_and_features_are_earlier_visits(
    visits, read_visits, separator, missing
):
    adni = read_visits(visits.rename(columns=lambda name: name.replace("_", separator)), missing)
    X = adni.data
    assert adni.outcomes.index.equals(X.index)
    assert adni.outcomes.index.name == "RID"
    assert adni.outcomes.fillna({"dementia": -1}).reset_index().to_numpy().tolist() == [
        [1, 1, "Dementia", "MCI"],
        [2, -1, "CN", "CN"],
        [4, 0, "MCI", "CN"],
    ]
    assert sorted(X.describe().index) == sorted(FEATURES)
    assert X.describe()["modality"].value_counts().to_dict() == {"cognitive": 12, "mri": 7}
    scores = [
        (date.year, value) for date, name, value in list_events(X, 0) if name == "RAVLT_learning"
    ]
    assert scores == [(2010, -1), (2011, -2)]


def test_methylation_stops_before_the_last_diagnosis(visits, read_visits):
    pairs = [(1, "2010-06-01"), (1, "2019-01-01"), (4, "2010-01-01"), (9, "2010-01-01")]
    methylation = pd.DataFrame(np.arange(8.0).reshape(4, 2), pd.MultiIndex.from_tuples(pairs))
    X = read_visits(visits, methylation=methylation, demographics=True).data
    assert X.modalities == ["cognitive", "mri", "static", "methylation"]
    block = X.blocks["methylation"]
    assert block.sizes.tolist() == [1, 0, 1]
    assert block.values[block.get_row_indices()].tolist() == [[0, 1], [4, 5]]
    with pytest.raises(ValueError, match=r"indexed by \(RID, date\)"):
        read_visits(visits, methylation=methylation.reset_index())


def test_missing_columns_and_dates_warn(visits, read_visits):
    with pytest.warns(UserWarning, match="lacks the columns 'TRABSCOR'"):
        assert len(read_visits(visits.drop(columns="TRABSCOR")).data.describe()) == 18
    with pytest.warns(UserWarning, match="1 row"):
        assert read_visits(visits.replace("2011-01-01", None)).data.lengths.tolist() == [1, 1, 1]


def test_invalid_tables_raise(visits, read_visits):
    for table, message in [
        (visits.drop(columns="DX"), "no column 'DX'"),
        (visits.drop(columns=FEATURES), "Pass the ADNIMERGE table"),
        (visits.replace("CN", "Healthy"), "'DX' holds 'Healthy'"),
        (visits.drop_duplicates("RID"), "visit before"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_visits(table)
