"""Cohorts and models that the tests of `inspection` share."""

from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from sklearn_caat import (
    CAATEmbedder,
    Cohort,
    SummaryFeatures,
)

ROLES = {"subject": "subject", "time": "hour", "variable": "variable", "value": "value"}


def make_hourly_cohort(events, static=()):
    return Cohort.from_long(events, **ROLES, static=static, time_unit="h")


def make_summary_pipeline(head):
    return make_pipeline(SummaryFeatures(), SimpleImputer(), head)


def make_untrained_embedder(**options):
    return CAATEmbedder(max_epochs=0, width=8, random_state=0, **options)
