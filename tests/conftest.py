"""Fixtures that several test packages share, and the ``compatibility`` marker."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from sklearn_caat import CAATEmbedder, Cohort
from sklearn_caat.datasets import make_cohort
from sklearn_caat.evaluation import make_probe
from tests.support.cohorts import ROLES

SKSURV_MODULES = "linear_model", "metrics", "nonparametric"
# The test modules that depend most on how pandas reads text, numbers and times.
PANDAS_TEST_MODULES = {"test_cohort", "test_combining", "test_files", "test_formats", "test_values"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        uses_sksurv = isinstance(item, pytest.Function) and "sksurv" in item.fixturenames
        if uses_sksurv or item.path.stem in PANDAS_TEST_MODULES:
            item.add_marker("compatibility")


@pytest.fixture(scope="session")
def data_home():
    """Return the directory of real data sets. If it is not set, skip the test, or fail in CI."""
    directory = os.environ.get("SKLEARN_CAAT_DATA")
    if directory:
        return Path(directory)
    if os.environ.get("SKLEARN_CAAT_REQUIRE_DATA"):
        pytest.fail("SKLEARN_CAAT_DATA is not set")
    pytest.skip("set SKLEARN_CAAT_DATA to run the tests on real data")


@pytest.fixture(scope="session")
def sksurv():
    """Return the members of ``SKSURV_MODULES`` as one namespace, or skip the test.

    scikit-survival is the reference implementation. `make test` installs it in a second
    environment.
    """
    members = {}
    for module_name in SKSURV_MODULES:
        members |= vars(pytest.importorskip(f"sksurv.{module_name}"))
    return SimpleNamespace(**members)


@pytest.fixture(params=["long", "wide", "csv", "convert"])
def build(request, tmp_path):
    """Return a function that builds a cohort from a long table, with each constructor in turn."""

    def build_cohort(table, **options):
        if request.param == "long":
            return Cohort.from_long(table, **ROLES, **options)
        if request.param == "wide":
            visits = table.pivot(index=["id", "t"], columns="name", values="value").reset_index()
            return Cohort.from_wide(visits, subject="id", time="t", **options)
        file_count = len(list(tmp_path.iterdir()))  # a unique file name for each call
        if request.param == "csv":
            path = tmp_path / f"{file_count}.csv"
            table.to_csv(path, index=False)
            return Cohort.read(path, **ROLES, **options)
        path = tmp_path / f"{file_count}.parquet"
        table.to_parquet(path)
        return Cohort.convert(path, path.with_suffix(".cohort"), **ROLES, **options)

    return build_cohort


@pytest.fixture(scope="module")
def simulated():
    """Return a simulated data set of 600 subjects."""
    return make_cohort(600, random_state=0)


@pytest.fixture(scope="module")
def model(simulated):
    """Return a linear probe for ``died``, fitted on the first 500 subjects of `simulated`."""
    embedder = CAATEmbedder(max_epochs=3, random_state=0)
    return make_probe(embedder).fit(simulated.data[:500], simulated.outcomes["died"][:500])


@pytest.fixture(scope="module")
def planted():
    """Return a cohort with six hourly visits, and a target equal to the last value of ``cause``."""
    values = np.random.default_rng(0).normal(size=(200, 6, 3))
    visits = pd.DataFrame(values.reshape(-1, 3), columns=["noise", "cause", "more noise"])
    visits["subject"], visits["hour"] = np.divmod(np.arange(len(visits)), 6)
    modalities = {"one": ["noise", "more noise"], "two": ["cause"]}
    X = Cohort.from_wide(visits, subject="subject", time="hour", modalities=modalities)
    return X, values[:, -1, 1]
