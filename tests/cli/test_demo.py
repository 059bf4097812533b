import sys

import pytest
from sklearn.utils import Bunch

from sklearn_caat import datasets
from sklearn_caat.cli import _demo as demo
from sklearn_caat.cli import main


@pytest.fixture(autouse=True)
def _shrink_simulated_task(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "_SIMULATED_TRAINING_SIZE", 30)
    monkeypatch.setattr(demo, "_SIMULATED_TEST_SIZE", 30)
    monkeypatch.chdir(tmp_path)


def test_simulated_demo_prints_disclaimer_and_writes_figure(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["demo"]) == 0
    stdout = capsys.readouterr().out
    for expected in ("simulated", "clinical quality", "embeddings +", "untrained +", "boosting"):
        assert expected in stdout
    assert [path.name for path in tmp_path.iterdir()] == ["demo.png"]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_physionet_demo_prints_scores_without_matplotlib(tmp_path, capsys, monkeypatch):
    fetch_calls = []

    def fetch_fake_set(name, data_home):
        fetch_calls.append((name, data_home))
        stays = datasets.make_cohort(30, random_state=len(fetch_calls))
        return Bunch(data=stays.data, outcomes={"In-hospital_death": stays.outcomes["died"]})

    monkeypatch.setattr(datasets, "fetch_physionet2012", fetch_fake_set)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["demo", "--physionet", "--data-home", "here"]) == 0
    stdout = capsys.readouterr().out
    assert fetch_calls == [("a", "here"), ("b", "here")]
    assert "auroc" in stdout
    assert "pip install matplotlib" in stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [["-o", "no/demo.png"], ["-o", "a.txt"], ["--data-home", "."]])
def test_bad_options_fail_before_any_work(options, capsys):
    assert main(["demo", *options]) == 1
    assert capsys.readouterr().out == ""
