import io
import tarfile
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sklearn_caat.datasets import _download as download
from sklearn_caat.datasets import _physionet as physionet
from sklearn_caat.datasets import fetch_physionet2012, fetch_physionet2019
from tests.support.records import list_events

STAYS_2012 = {
    "set-a/12.txt": "00:00,RecordID,12\n00:00,Age,54\n00:00,Gender,0\n00:00,Height,-1\n"
    "00:00,ICUType,4\n00:00,Weight,70\n00:30,HR,73\n10:15,Weight,-1\n48:00,Weight,72",
    "set-a/11.txt": "00:00,RecordID,11\n00:00,Age,80\n00:00,Gender,-1\n00:00,ICUType,1\n",
}
OUTCOMES = b"RecordID,Length_of_stay,In-hospital_death\n12,-1,1\n11,5,0\n"
COLUMNS_2019 = [
    *" ".join(physionet._MODALITIES_2019.values()).split(),
    *["Age", "Gender", "Unit1", "Unit2", "HospAdmTime", "ICULOS", "SepsisLabel"],
]


def make_archive(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def make_psv(rates, labels):
    lines = ["|".join(COLUMNS_2019)]
    for hour, (rate, label) in enumerate(zip(rates, labels, strict=True)):
        row = {"HR": rate, "Age": 60, "ICULOS": hour + 5, "SepsisLabel": label}
        lines.append("|".join(str(row.get(name, "NaN")) for name in COLUMNS_2019))
    return "\n".join([*lines, ""]).encode()


@pytest.fixture
def mock_server(monkeypatch):
    """A loopback server that replaces PhysioNet. Files in ``truncated_paths`` stop halfway."""
    header = "Time,Parameter,Value\n"
    files = {
        "/set-a.tar.gz": make_archive(
            {n: (header + rows).encode() for n, rows in STAYS_2012.items()}
        ),
        "/Outcomes-a.txt": OUTCOMES,
        "/training_setA/": b'<a href="../">..</a><a href="p01.psv">1</a><a href="p03.psv">3</a>',
        "/training_setA/p01.psv": make_psv(["NaN", 80, 90], [0, 0, 1]),
        "/training_setA/p03.psv": make_psv([70, "NaN"], [0, 0]),
    }
    mock_server = SimpleNamespace(files=files, truncated_paths=set(), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mock_server.requests.append(self.path)
            body = files.get(self.path)
            if body is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(
                body[: len(body) // 2] if self.path in mock_server.truncated_paths else body
            )

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("URL_2012", "URL_2019"):
            monkeypatch.setattr(physionet, name, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(download, "fetch_file", partial(download.fetch_file, delay=0))
        yield mock_server
        server.shutdown()


def test_2012_is_downloaded_once_and_parsed(mock_server, tmp_path):
    fetch_physionet2012(data_home=tmp_path)
    icu = fetch_physionet2012("a", tmp_path)
    assert mock_server.requests == ["/set-a.tar.gz", "/Outcomes-a.txt"]
    assert icu.outcomes.index.equals(icu.data.index)
    assert icu.outcomes.index.name == "RecordID"
    assert icu.outcomes.reset_index().to_numpy().tolist() == [[11, 5, 0], [12, -1, 1]]
    assert list_events(icu.data, 0) == [(None, "Age", 80), (None, "ICUType", 1)]
    assert list_events(icu.data, 1) == [
        (None, "AdmissionWeight", 70),
        (None, "Age", 54),
        (None, "Gender", 0),
        (None, "ICUType", 4),
        (0.5, "HR", 73),
        (48, "Weight", 72),
    ]


@pytest.mark.parametrize("fault", ["truncated", "missing"])
def test_failed_download_leaves_no_file_and_can_be_retried(mock_server, tmp_path, fault):
    original_files = dict(mock_server.files)
    mock_server.truncated_paths.add("/set-a.tar.gz")
    if fault == "missing":
        del mock_server.files["/set-a.tar.gz"]
    with pytest.raises(OSError, match=r"Could not download .* save it as .*set-a.tar.gz"):
        fetch_physionet2012(data_home=tmp_path)
    assert not list((tmp_path / "physionet2012").iterdir())
    mock_server.truncated_paths.clear()
    mock_server.files.update(original_files)
    assert len(fetch_physionet2012(data_home=tmp_path).data) == 2


@pytest.mark.parametrize("name", ["set-a.tar.gz", "Outcomes-a.txt"])
def test_error_page_is_not_cached_and_damaged_cache_raises(mock_server, tmp_path, name):
    page = b"<html>Sign in to this network</html>"
    mock_server.files[f"/{name}"] = page
    with pytest.raises(OSError, match=f"{name} .*not that file"):
        fetch_physionet2012(data_home=tmp_path)
    assert not list(tmp_path.rglob(f"*{name}*"))
    (tmp_path / "physionet2012" / name).write_bytes(page)
    with pytest.raises(OSError, match=f"{name} is damaged.*Delete it"):
        fetch_physionet2012(data_home=tmp_path)


def test_archive_skips_macos_metadata_files(tmp_path):
    path = tmp_path / "a.tar.gz"
    path.write_bytes(make_archive({"a/1.txt": b"x", "a/._1.txt": b"\0"}))
    assert download.read_archive(path, ".txt") == {"1": b"x"}


def test_partial_directory_is_completed(mock_server, tmp_path):
    directory = tmp_path / "physionet2019" / "training_setA"
    directory.mkdir(parents=True)
    (directory / "p01.psv").write_bytes(mock_server.files["/training_setA/p01.psv"])
    for _ in range(2):
        assert len(fetch_physionet2019(data_home=tmp_path).data) == 2
        (directory / "p03.psv").unlink()
    assert mock_server.requests == ["/training_setA/", *["/training_setA/p03.psv"] * 2]


def test_truncated_archive_raises(tmp_path):
    rng = np.random.default_rng(0)
    content = make_archive({f"{stay}.txt": rng.bytes(2000) for stay in range(20)})
    for size in (len(content) // 2, len(content) - 4):
        (tmp_path / "truncated.tar.gz").write_bytes(content[:size])
        with pytest.raises(OSError, match="damaged"):
            download.read_archive(tmp_path / "truncated.tar.gz", ".txt")


@pytest.mark.parametrize("fetch", [fetch_physionet2012, fetch_physionet2019])
@pytest.mark.parametrize("sets", [(), ("z",), "ab"])
def test_unknown_sets_raise(mock_server, tmp_path, fetch, sets):
    with pytest.raises(ValueError, match="sets must be"):
        fetch(sets, tmp_path)
    assert not mock_server.requests


def test_data_home_prefers_argument_then_environment_then_cache(monkeypatch):
    monkeypatch.setenv("SKLEARN_CAAT_DATA", "from_environment")
    assert download.get_data_home("from_argument") == Path("from_argument")
    assert download.get_data_home(None) == Path("from_environment")
    monkeypatch.delenv("SKLEARN_CAAT_DATA")
    assert download.get_data_home(None).name == "sklearn-caat"


def test_2019_resumes_and_counts_hours_from_the_first_row(mock_server, tmp_path):
    mock_server.truncated_paths.add("/training_setA/p03.psv")
    with pytest.raises(OSError, match="Try again to resume"):
        fetch_physionet2019(data_home=tmp_path)
    mock_server.truncated_paths.clear()
    icu = fetch_physionet2019(data_home=tmp_path)
    assert mock_server.requests.count("/training_setA/p01.psv") == 1
    assert (icu.outcomes.index.name, icu.outcomes.index.tolist()) == ("stay", ["p01", "p03"])
    np.testing.assert_array_equal(icu.outcomes, [[1, 2, 3], [0, np.nan, 2]])
    assert icu.data.every("1h").align(icu.hourly)["p01"].to_dict() == {1: 0, 2: 1}
    first_events = [(None, "Age", 60), (1, "HR", 80)]
    assert list_events(icu.data, 0) == [*first_events, (2, "HR", 90)]
    assert list_events(icu.data.until(1), 0) == first_events

    mock_server.requests.clear()
    assert len(fetch_physionet2019(data_home=tmp_path).data) == 2
    assert not mock_server.requests


def test_2019_index_page_without_records_raises(mock_server, tmp_path):
    mock_server.files["/training_setA/"] = b"<html>Sign in to this network</html>"
    with pytest.raises(OSError, match="not that file"):
        fetch_physionet2019(data_home=tmp_path)


def test_real_2012_matches_raw_files(mock_server, data_home):
    icu = fetch_physionet2012(data_home=data_home)
    X = icu.data
    assert (len(X), icu.outcomes["In-hospital_death"].sum()) == (4000, 554)
    assert X.modalities == ["labs", "static", "support", "vitals"]
    assert (X.lengths == 0).sum() == 3
    assert not X.describe().index.isin([*icu.outcomes, "RecordID"]).any()
    with tarfile.open(data_home / "physionet2012" / "set-a.tar.gz") as tar:
        name = next(member for member in tar if member.isfile())
        lines = tar.extractfile(name).read().decode().split()[1:]
    expected = set()
    for time_text, variable, value in (line.split(",") for line in lines):
        if time_text != "00:00":
            expected.add((int(time_text[:2]) * 60 + int(time_text[3:]), variable, float(value)))
    rows = list_events(X, X.subjects.get_loc(int(Path(name.name).stem)))
    assert {(round(hour * 60), *rest) for hour, *rest in rows if hour} == expected


def test_real_2019_gives_the_documented_task(mock_server, data_home):
    icu = fetch_physionet2019(data_home=data_home)
    stays = icu.outcomes
    assert (len(stays), stays["SepsisLabel"].sum()) == (20336, 1790)
    assert stays["record_hours"].sum() == 790215
    at_risk = (stays["record_hours"] > 24) & ~(stays["first_positive_hour"] < 24)
    X = icu.data[at_risk].until(23)
    y = stays["SepsisLabel"][at_risk]
    assert (len(X), round(y.mean(), 3), X.lengths.max()) == (15219, 0.062, 24)
    assert not X.describe().index.isin([*stays, "ICULOS"]).any()
    assert not X.schema.constant
