"""The losses, base learners and stacking weights, against naive or scikit-learn references."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from sklearn_caat._ensemble import _solver, fit_linear, fit_stacking_weights, fit_trees
from sklearn_caat._metrics import make_cox_labels
from sklearn_caat._networks._losses import (
    CoxLoss,
    CrossEntropyLoss,
    GroupedTimeLoss,
    SquaredErrorLoss,
)
from sklearn_caat.evaluation._baselines import make_logistic_regression
from tests.support.cohorts import make_survival_target

SAMPLE_COUNT = 400
FOLD_COUNT = 4
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(SAMPLE_COUNT, 5)).astype(np.float32)
SAMPLE_WEIGHTS = RNG.uniform(0.5, 2, SAMPLE_COUNT).astype(np.float32)
LATENT_RISK = FEATURES[:, 0] + RNG.logistic(size=SAMPLE_COUNT).astype(np.float32)
EVENT = RNG.random(SAMPLE_COUNT) < 0.7
DURATION = np.ceil(5 * np.exp(-LATENT_RISK / 2))
LOSSES = {
    "binary": CrossEntropyLoss(torch.tensor(LATENT_RISK > 0).long()),
    "multiclass": CrossEntropyLoss(torch.tensor(np.digitize(LATENT_RISK, [-1, 1])), 3),
    "regression": SquaredErrorLoss(torch.tensor(LATENT_RISK)),
    "survival": CoxLoss(torch.tensor(make_cox_labels(EVENT, DURATION)).float()),
}


def make_fold_weights(sample_count):
    """Return a row per fold that gives that fold zero weight, and then a row of ones."""
    fold_indices = np.arange(sample_count) % FOLD_COUNT
    return torch.tensor(fold_indices != np.arange(FOLD_COUNT + 1)[:, None]).float()


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_loss_gradient_matches_autograd(loss):
    shape = FOLD_COUNT + 1, loss.n_outputs, SAMPLE_COUNT
    outputs = torch.tensor(RNG.normal(size=shape), requires_grad=True)
    weights = make_fold_weights(SAMPLE_COUNT) * torch.tensor(SAMPLE_WEIGHTS).double()
    loss.compute_total(outputs, weights).sum().backward()
    gradient, _ = loss.compute_gradient_and_hessian(outputs.detach(), weights)
    assert_allclose(gradient, outputs.grad, atol=1e-8)


@pytest.mark.parametrize("shift", [-1000, 0, 50, 1000])
def test_cox_loss_is_positive_and_finite_for_extreme_outputs(shift):
    outputs = torch.tensor(30 * LATENT_RISK + shift)[None, None]
    assert 0 < LOSSES["survival"].compute_total(outputs, torch.ones(1, SAMPLE_COUNT)) < np.inf


@pytest.mark.parametrize("name", ["binary", "multiclass", "regression"])
def test_linear_model_matches_scikit_learn(name):
    loss = LOSSES[name]
    [model], _ = fit_linear(
        torch.tensor(FEATURES.T), loss, torch.tensor(SAMPLE_WEIGHTS)[None], [10]
    )
    reference = Ridge(10) if name == "regression" else make_logistic_regression(10, tol=1e-8)
    reference.fit(FEATURES, loss.labels.numpy(), sample_weight=SAMPLE_WEIGHTS)
    assert_allclose(model.bias, reference.intercept_, atol=5e-3)
    assert_allclose(model.weight, np.atleast_2d(reference.coef_), atol=3e-3)


def test_linear_cox_model_matches_scikit_survival(sksurv):
    weights = torch.ones(1, SAMPLE_COUNT)
    [model], _ = fit_linear(torch.tensor(FEATURES.T), LOSSES["survival"], weights, [10])
    y = make_survival_target(EVENT, DURATION)
    reference = sksurv.CoxPHSurvivalAnalysis(10).fit(FEATURES, y)
    assert_allclose(model.weight, np.atleast_2d(reference.coef_), atol=3e-3)


@pytest.mark.parametrize(("fit_learner", "penalties_or_seed"), [(fit_linear, [1]), (fit_trees, 0)])
def test_out_of_fold_outputs_are_uncorrelated_with_random_labels(fit_learner, penalties_or_seed):
    rng = np.random.default_rng(1)
    features = torch.tensor(rng.normal(size=(300, 200))).float()  # (features, samples)
    y = rng.normal(size=200).astype(np.float32)
    loss = SquaredErrorLoss(torch.tensor(y))
    _, out_of_fold = fit_learner(features, loss, make_fold_weights(200), penalties_or_seed)
    assert abs(np.corrcoef(out_of_fold[0], y)[0, 1]) < 0.25


def test_trees_learn_an_interaction_and_match_a_naive_traversal():
    y = np.float32((FEATURES[:, 0] > 0) == (FEATURES[:, 1] > 0)) + 3
    loss = SquaredErrorLoss(torch.tensor(y[:300]))
    trees, _ = fit_trees(torch.tensor(FEATURES[:300].T), loss, make_fold_weights(300), 0)
    assert np.abs(trees(FEATURES[300:])[:, 0] - y[300:]).mean() < 0.2

    last_copy_outputs = trees(np.tile(FEATURES, (3, 1)))[2 * SAMPLE_COUNT :]
    for sample, output in zip(FEATURES[:5], last_copy_outputs[:5], strict=True):
        # The results of an oblivious tree's four splits are the bits of its leaf index.
        leaf_indices = (sample[trees.feature] > trees.threshold) @ [8, 4, 2, 1]
        expected = sum(map(np.take, trees.leaves, leaf_indices))
        assert_allclose(output, expected, rtol=1e-5)


def test_stacking_recovers_a_known_temperature():
    sample_count = 20_000
    rng = np.random.default_rng(0)
    logits, noise = torch.tensor(rng.normal(size=(2, 1, sample_count)), dtype=torch.float)
    y = torch.tensor(rng.random(sample_count)) < logits[0].sigmoid()
    learner_outputs = torch.stack([noise, 4 * logits + 1])
    weights, intercepts = fit_stacking_weights(
        learner_outputs, CrossEntropyLoss(y.long()), make_fold_weights(sample_count)
    )
    assert_allclose([*weights, *intercepts], [0, 0.25, -0.25], atol=0.05)


@pytest.mark.parametrize("penalty", [1, 100])
def test_linear_model_matches_scikit_learn_for_a_rare_outcome_and_500_features(penalty):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(3000, 20))
    loadings = rng.normal(size=(20, 500))
    features = (factors @ loadings / 5 + rng.normal(3, 0.5, (3000, 500))).astype(np.float32)
    ranks = (factors[:, 0] + rng.logistic(size=3000)).argsort().argsort()
    y = ranks >= 2970  # a prevalence of exactly 1%
    loss = CrossEntropyLoss(torch.tensor(y).long())
    [model], _ = fit_linear(torch.tensor(features.T), loss, torch.ones(1, 3000), [penalty])
    reference = make_logistic_regression(penalty, solver="newton-cholesky", tol=1e-10)
    reference.fit(features.astype(float), y)
    assert_allclose(model(features)[:, 0], reference.decision_function(features), atol=0.03)
    assert torch.tensor(model(features)).sigmoid().mean() == pytest.approx(0.01, rel=0.005)


def test_solver_warns_if_it_stops_before_convergence(monkeypatch):
    monkeypatch.setattr(_solver, "MAX_ITERATIONS", 1)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        fit_linear(torch.tensor(FEATURES.T), LOSSES["binary"], make_fold_weights(SAMPLE_COUNT), [1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("output_count", [1, 3])
def test_class_absent_from_a_training_fold_gets_a_pseudocount_of_one_half(output_count):
    labels = torch.tensor(np.arange(SAMPLE_COUNT) % 2 * (output_count - 1))
    labels[0] = 1  # the only sample of class 1
    loss = CrossEntropyLoss(labels, output_count)
    _, outputs = fit_linear(torch.tensor(FEATURES.T), loss, make_fold_weights(SAMPLE_COUNT), [1000])
    probability = outputs[0, 0].sigmoid() if output_count == 1 else outputs[:, 0].softmax(0)[1]
    assert probability == pytest.approx(0.5 / 300, rel=0.1)


def test_grouped_time_loss_is_the_negative_profile_log_likelihood():
    duration = DURATION[:60].clip(max=6)
    event = EVENT[:60] & (duration < 6)
    sample_weights = SAMPLE_WEIGHTS[:60].astype(float)
    labels = make_cox_labels(event, duration)
    time_indices = labels[:, 1].astype(int)
    hazard_ratios = np.exp(FEATURES[:60, 0].astype(float))

    def compute_negative_log_likelihood(log_baseline_hazards):
        baseline_hazards = np.exp(log_baseline_hazards)
        cumulative_hazards = baseline_hazards.cumsum()[time_indices]
        final_hazards = baseline_hazards[time_indices]
        survived_hazards = hazard_ratios * (cumulative_hazards - event * final_hazards)
        event_log_probabilities = np.log1p(-np.exp(-hazard_ratios * final_hazards))
        return sample_weights @ (survived_hazards - event * event_log_probabilities)

    initial_log_hazards = np.full(time_indices.max() + 1, -2.0)
    expected = minimize(compute_negative_log_likelihood, initial_log_hazards).fun
    outputs = torch.tensor(np.log(hazard_ratios))[None, None].requires_grad_()
    loss = GroupedTimeLoss(torch.tensor(labels).float())
    weights = torch.tensor(sample_weights)[None]
    assert loss.compute_total(outputs, weights).item() == pytest.approx(expected, abs=1e-3)
    assert torch.autograd.gradcheck(
        lambda values: loss.compute_total(values, weights), outputs, atol=1e-4
    )


def test_boosting_log_loss_is_no_worse_than_scikit_learns():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6000, 10)).astype(np.float32)
    y = features[:, 0] * features[:, 1] + np.abs(features[:, 2]) + rng.logistic(size=6000) > 1
    X_train, X_test = np.split(features, [2000])
    y_train, y_test = np.split(y, [2000])
    loss = CrossEntropyLoss(torch.tensor(y_train).long())
    trees, _ = fit_trees(torch.tensor(X_train.T.copy()), loss, make_fold_weights(2000), 0)
    probabilities = torch.tensor(trees(X_test)[:, 0]).sigmoid()
    reference = HistGradientBoostingClassifier(learning_rate=0.04, max_depth=4, max_iter=200)
    reference_probabilities = reference.fit(X_train, y_train).predict_proba(X_test)
    assert log_loss(y_test, probabilities) < log_loss(y_test, reference_probabilities) + 0.01
