"""Format 2 becomes format 3."""

import numpy as np

from sklearn_caat._persistence import (
    _format2_estimators,
    _format2_features,
    _format2_networks,
)
from sklearn_caat._persistence._stored_records import Fields, Upgrade, stored, upgrade_records


def _wrap_upgrade(name: str, upgrade_fields: Upgrade) -> Upgrade:
    return lambda fields: stored(name, **upgrade_fields(fields))


_UPGRADES = {
    name: _wrap_upgrade(name, upgrade_fields)
    for module in (_format2_features, _format2_networks, _format2_estimators)
    for name, upgrade_fields in module.UPGRADES.items()
}


def upgrade_format2(attributes: Fields) -> Fields:
    attributes = _format2_estimators.upgrade_attributes(attributes)
    attributes = upgrade_records(attributes, _UPGRADES)
    return _upgrade_predictor(attributes) if "networks_" in attributes else attributes


def _upgrade_predictor(attributes: Fields) -> Fields:
    """Replace the parallel lists of networks, tabular models and weights by base learners."""
    frozen_network, *fold_networks = attributes.pop("networks_")
    learners = [stored("frozen-network-learner", network=frozen_network)]
    weights = attributes.pop("weights_")
    if fold_networks:
        learners.append(stored("fine-tuned-network-learner", networks=fold_networks))
        # Each fold model had an equal part of this learner's weight.
        weights = np.delete(weights, range(2, len(fold_networks) + 1))
        weights[1] *= len(fold_networks)
    tabular_models = attributes.pop("heads_")
    if tabular_models:
        learners.append(stored("boosting-learner", trees=tabular_models[0]))
        learners.append(stored("linear-learner", model=tabular_models[1]))
    new_attributes = {
        "base_learners_": learners,
        "learner_weights_": weights,
        "learner_scores_": attributes.pop("credit_")[: len(learners)],
        "label_name_": None,
    }
    return {"summary_": None} | attributes | new_attributes
