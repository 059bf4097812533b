"""The groups of values that are occluded together: by period, modality, variable or user's dict."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sklearn_caat._features import is_wide_block, list_variables, select_longest_prefixes
from sklearn_caat._records import STATIC_TIME, RaggedRows, disambiguate_names, format_names
from sklearn_caat.cohort import Cohort
from sklearn_caat.inspection._model_output import ExplainedOutput
from sklearn_caat.inspection._occlusion import (
    NO_GROUP,
    FeatureGroups,
    OcclusionInput,
    compute_occlusion_effects,
)

type NamedGroups = Mapping[Hashable, str | Iterable[str]]

OTHER_VARIABLES = "(other variables)"
_SCREENING_ROUND_COUNT = 32


def group_by_period(X: Cohort, edges: NDArray[np.float64]) -> FeatureGroups:
    """Group rows by the ``(samples, periods + 1)`` edges. Samples must not share rows."""
    period_count = edges.shape[1] - 1

    def find_period_indices(rows: RaggedRows) -> NDArray[np.integer]:
        sample_indices = rows.get_sample_indices()
        times = rows.time[rows.get_row_indices()]
        # A record of one instant has equal edges, and so lies in the last period.
        period_indices = np.zeros(len(times), dtype=int)
        for edge_index in range(1, period_count):
            period_indices += times >= edges[sample_indices, edge_index]
        return np.where(times > STATIC_TIME, period_indices, NO_GROUP)

    block_groups = {name: find_period_indices(block)[:, None] for name, block in X.blocks.items()}
    labels: list[Hashable] = list(range(1, period_count + 1))
    return FeatureGroups(labels, find_period_indices(X.events), block_groups)


class VariableCatalog:
    """A cohort's variables: those of events, the features of narrow blocks, then wide blocks.

    A wide block counts as one variable.
    """

    def __init__(self, X: Cohort) -> None:
        self._wide_modalities = [name for name, block in X.blocks.items() if is_wide_block(block)]
        variables, self.feature_slices = list_variables(X, self._wide_modalities)
        self.narrow_count = len(variables.name)
        self.modalities = np.append(variables.modality, self._wide_modalities)
        names = np.append(variables.name, self._wide_modalities)
        self.names = disambiguate_names(names, self.modalities)

    def group_by_modality(self, X: Cohort) -> FeatureGroups:
        group_indices, labels = pd.factorize(self.modalities, sort=True)
        return self._expand_to_values(X, list(labels), group_indices)

    def group_by_variable(self, X: Cohort, selected_names: pd.Index) -> FeatureGroups:
        """Make a group of each selected variable. `OTHER_VARIABLES` selects all the rest."""
        labels = list(selected_names)
        group_indices = selected_names.get_indexer(self.names)
        other_index = labels.index(OTHER_VARIABLES) if OTHER_VARIABLES in labels else NO_GROUP
        group_indices[~self.names.isin(selected_names)] = other_index
        return self._expand_to_values(X, labels, group_indices)

    def group_by_mapping(self, X: Cohort, named_groups: NamedGroups) -> FeatureGroups:
        group_indices = np.full(len(self.names), NO_GROUP)
        for index, members in enumerate(named_groups.values()):
            member_names = pd.Index([members] if isinstance(members, str) else list(members))
            unknown_names = member_names.difference(self.names)
            if len(unknown_names):
                raise ValueError(
                    f"by names {format_names(unknown_names)}. X.describe() lists the variables."
                )
            member_mask = self.names.isin(member_names)
            duplicate_names = self.names[member_mask & (group_indices != NO_GROUP)]
            if len(duplicate_names):
                raise ValueError(
                    f"by puts {format_names(duplicate_names)} in two groups. Keep each in one."
                )
            group_indices[member_mask] = index
        return self._expand_to_values(X, list(named_groups), group_indices)

    def _expand_to_values(
        self, X: Cohort, labels: list[Hashable], group_indices: NDArray[np.integer]
    ) -> FeatureGroups:
        """Give each value in ``X`` the group of its variable."""
        block_groups = {}
        for modality, block in X.blocks.items():
            if modality in self.feature_slices:
                block_groups[modality] = group_indices[self.feature_slices[modality]]
            else:
                variable_index = self.narrow_count + self._wide_modalities.index(modality)
                block_groups[modality] = np.full(
                    (len(block.time), 1), group_indices[variable_index]
                )
        return FeatureGroups(labels, group_indices[X.events.variable], block_groups)


def select_influential_variables(
    output: ExplainedOutput,
    occlusion_input: OcclusionInput,
    catalog: VariableCatalog,
    max_count: int,
) -> pd.Index:
    """Return at most ``max_count`` variable names, then `OTHER_VARIABLES` if any are left."""
    names = catalog.names
    if len(names) <= max_count:
        return names
    narrow_blocks = {
        name: item for name, item in output.X.blocks.items() if not is_wide_block(item)
    }
    records = select_longest_prefixes(replace(output.X, left_out={}, blocks=narrow_blocks))
    description = records.describe()
    # Wide blocks come last. They keep these infinite keys, and so are always selected.
    counts, coverages, influences = np.full((3, len(names)), np.inf)
    counts[: len(description)] = description["count"]
    coverages[: len(description)] = description["coverage"]
    if np.count_nonzero(counts) <= max_count:
        return names[counts > 0]
    influences[: catalog.narrow_count] = _screen_variables(output, occlusion_input, catalog)
    influences[counts == 0] = 0
    ranking = np.lexsort((-counts, -coverages, -influences))  # the last key is the primary one
    return pd.Index([*names[np.sort(ranking[:max_count])], OTHER_VARIABLES])


def _screen_variables(
    output: ExplainedOutput, occlusion_input: OcclusionInput, catalog: VariableCatalog
) -> NDArray[np.float64]:
    """Estimate each narrow variable's total squared effect by random group testing.

    Each round occludes a few of every record's variables. Records assign variables to rounds
    independently, so that the effects of variables in the same round average out.
    """
    X = occlusion_input.X
    variable_count = len(X.variables.name)
    # Prefixes of one record share rows, so they get the same assignment and count together.
    record_starts, sample_records = np.unique(X.events.start, return_inverse=True)
    row_records = record_starts.searchsorted(np.arange(len(X.events.time)), side="right") - 1
    row_pairs, pair_keys = pd.factorize(row_records * variable_count + X.events.variable, sort=True)
    pair_records, pair_variables = np.divmod(pair_keys, max(variable_count, 1))
    random_keys = np.random.default_rng(0).random(len(pair_keys))
    pair_rounds = np.lexsort((random_keys, pair_records)) % _SCREENING_ROUND_COUNT

    # The features of blocks are occluded for all samples at once, in a second set of rounds.
    feature_rounds = (
        _SCREENING_ROUND_COUNT + np.arange(catalog.narrow_count) % _SCREENING_ROUND_COUNT
    )
    block_rounds = {}
    for modality, block in X.blocks.items():
        if modality in catalog.feature_slices:
            block_rounds[modality] = feature_rounds[catalog.feature_slices[modality]]
        else:
            block_rounds[modality] = np.full((len(block.time), 1), NO_GROUP)

    labels: list[Hashable] = list(range(2 * _SCREENING_ROUND_COUNT))
    rounds = FeatureGroups(labels, pair_rounds[row_pairs], block_rounds)
    sample_squares = compute_occlusion_effects(output, occlusion_input, rounds) ** 2
    record_squares = pd.DataFrame(sample_squares).groupby(sample_records).sum().to_numpy()
    pair_squares = record_squares[pair_records, pair_rounds]
    event_influences = np.bincount(pair_variables, pair_squares, minlength=variable_count)
    feature_influences = record_squares.sum(axis=0)[feature_rounds[variable_count:]]
    return np.append(event_influences, feature_influences)
