"""Simulated records, public ICU data sets, and readers for common research formats.

Each function returns a `sklearn.utils.Bunch` with ``data`` (a `Cohort`), ``outcomes`` (a DataFrame
indexed as ``data.index``) and ``DESCR``. Outcomes are never among the features.
"""

from sklearn_caat.datasets._adni import read_adnimerge
from sklearn_caat.datasets._meds import read_meds
from sklearn_caat.datasets._mimic3 import read_mimic3
from sklearn_caat.datasets._mimic3_benchmark import read_mimic3_benchmark
from sklearn_caat.datasets._physionet import fetch_physionet2012, fetch_physionet2019
from sklearn_caat.datasets._simulated import make_cohort

__all__ = [
    "fetch_physionet2012",
    "fetch_physionet2019",
    "make_cohort",
    "read_adnimerge",
    "read_meds",
    "read_mimic3",
    "read_mimic3_benchmark",
]
