"""Learned embeddings of tokens (codes and words), and the head that predicts their counts."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sklearn_caat._networks._config import EncoderConfig
from sklearn_caat._networks._modules import StochasticModule
from sklearn_caat._networks._sequences import Batch
from sklearn_caat._networks._token_batches import HISTORY_ROW_COUNT, TokenBatch

_TOKEN_DROPOUT = 0.6
# Token dropout draws one value per group; token `i` is in group `i % 512`.
_DROPOUT_GROUP_COUNT = 512
_EMBEDDING_INIT_BOUND = 0.17
_RANDOM_INIT_WEIGHT = 0.2  # of the random vectors, where they are added to SVD components

_HEAD_RANK = 96
_HEAD_INIT_BOUND = 0.04
_SAMPLED_TOKEN_COUNT = 256  # per update, so that its cost does not grow with the vocabulary
_SAMPLED_STEP_TOKEN_COUNT = 64  # for single steps, at which only common tokens are forecast
_MIN_DOCUMENT_FREQUENCY = 1e-4
_MAX_LOG_RATE = 4  # above every target, so the gradient need not grow further


@dataclass(frozen=True)
class TokenTarget:
    """A time range over which `TokenHead` predicts log2(1 + steps that contain the token)."""

    loss_weight: float
    prior_rate: float  # the initial prediction, as a multiple of the token's document frequency
    lookahead: int  # the number of steps that must follow for the target to be known


_TOKEN_TARGETS = {
    # All steps so far, without and with exponential decay.
    "total": TokenTarget(loss_weight=0.5, prior_rate=0.5, lookahead=0),
    "decayed": TokenTarget(loss_weight=0.5, prior_rate=0.3, lookahead=0),
    # The next step, and the later ones within one time constant of the decay.
    "short_term": TokenTarget(loss_weight=1.5, prior_rate=0.3, lookahead=1),
    "next": TokenTarget(loss_weight=0.25, prior_rate=0.1, lookahead=1),
    "second": TokenTarget(loss_weight=0.25, prior_rate=0.1, lookahead=2),
}
_SINGLE_STEP_TARGETS = "next", "second"


class TokenEmbedding(StochasticModule):
    """Sum the vectors of a record's tokens up to each step, without and with exponential decay."""

    token_weights: Tensor  # (vocabulary,), fixed

    def __init__(self, vocabulary_size: int, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.vectors = nn.Parameter(torch.empty(vocabulary_size, config.width))
        nn.init.uniform_(self.vectors, -_EMBEDDING_INIT_BOUND, _EMBEDDING_INIT_BOUND)
        self.projection = nn.Linear(2 * config.width, config.width, bias=False)
        self.register_buffer("token_weights", torch.ones(vocabulary_size))

    def set_token_weights(self, weights: NDArray[np.floating]) -> None:
        self.token_weights.copy_(torch.tensor(weights))

    @torch.no_grad()
    def add_components_to_vectors(self, components: NDArray[np.floating]) -> None:
        """Shrink the random vectors, and add ``components`` scaled to their former norm."""
        scaled_components = torch.tensor(components)
        scaled_components *= self.vectors.norm() / scaled_components.norm().clamp(min=1)
        self.vectors.mul_(_RANDOM_INIT_WEIGHT).add_(scaled_components)

    def forward(self, tokens: TokenBatch) -> Tensor:
        """Return ``(batch, steps, width)``, which is zero until a record's first token."""
        batch_size, step_count = tokens.inverse_norm.shape
        row_count = HISTORY_ROW_COUNT + step_count
        weights = tokens.per_sample_weights * self.token_weights[tokens.token_ids]
        if self.training:
            # A token is dropped at all steps, so it has to be predicted from the other tokens.
            draws = self.draw_uniform(tokens.inverse_norm[:, :1].expand(-1, _DROPOUT_GROUP_COUNT))
            segment_indices = tokens.row_indices // row_count
            group_indices = tokens.token_ids % _DROPOUT_GROUP_COUNT
            keep_mask = draws[segment_indices, group_indices] >= _TOKEN_DROPOUT
            weights = weights * keep_mask / (1 - _TOKEN_DROPOUT)
        row_sums = F.embedding_bag(
            tokens.token_ids, self.vectors, tokens.offsets, mode="sum", per_sample_weights=weights
        )
        total, decayed = tokens.accumulate_rows(row_sums.view(batch_size, row_count, -1))
        sums = torch.cat([total, self.config.decayed_sum_scale * decayed], dim=-1)
        scale = self.config.token_embedding_scale * tokens.inverse_norm[..., None]
        return self.projection(sums * scale)


class TokenHead(StochasticModule):
    """A low-rank Poisson regression of each of `_TOKEN_TARGETS` on a step's embedding."""

    document_frequency: Tensor  # (vocabulary,): the fraction of patients who have each token

    def __init__(self, vocabulary_size: int, input_width: int, use_forecast_targets: bool) -> None:
        super().__init__()
        self.use_forecast_targets = use_forecast_targets
        names = [
            name
            for name, target in _TOKEN_TARGETS.items()
            if use_forecast_targets or not target.lookahead
        ]
        self.projections = nn.ModuleDict(
            {name: nn.Linear(input_width, _HEAD_RANK) for name in names}
        )
        self.vectors = nn.Parameter(torch.empty(vocabulary_size, _HEAD_RANK))
        nn.init.uniform_(self.vectors, -_HEAD_INIT_BOUND, _HEAD_INIT_BOUND)
        self.bias = nn.ParameterDict({name: torch.zeros(vocabulary_size) for name in names})
        self.register_buffer("document_frequency", torch.ones(vocabulary_size))

    def set_document_frequency(self, frequency: NDArray[np.floating]) -> None:
        self.document_frequency.copy_(torch.tensor(frequency))

    def forward(self, encoded: Tensor, tokens: TokenBatch, batch: Batch) -> Tensor:
        """Return the loss of ``encoded``, ``(batch, loss positions, width)``, on sampled tokens."""
        token_ids = self._sample_token_ids()
        vectors = self.vectors[token_ids]
        positions = torch.arange(batch.rows.shape[1], device=encoded.device)[batch.loss_positions]
        valid_mask = batch.valid_mask[:, batch.loss_positions]
        loss = encoded.new_zeros((), dtype=torch.float32)
        for name, counts in self._make_targets(tokens, token_ids, batch).items():
            target = _TOKEN_TARGETS[name]
            token_count = counts.shape[-1]
            known_mask = valid_mask & (positions + target.lookahead < batch.lengths[:, None])
            # Normalise by the expected loss of the prior, so that targets are comparable.
            prior = self._compute_prior_rates(name, token_ids[:token_count])
            prior_loss = known_mask.sum().clamp(min=1) * prior @ (1 - prior.log())
            weights = known_mask * (target.loss_weight / prior_loss)
            log_rates = self._predict_log_rates(
                name, encoded, token_ids[:token_count], vectors[:token_count]
            )
            loss = loss + compute_poisson_loss(log_rates, counts.float(), weights)
        return loss

    def predict_probabilities(self, encoded: Tensor, token_ids: NDArray[np.integer]) -> Tensor:
        """Return ``(batch, 2, tokens)``: each token's probability at the next two steps."""
        ids = torch.as_tensor(token_ids, device=encoded.device)
        log_rates = [
            self._predict_log_rates(name, encoded, ids, self.vectors[ids])
            for name in _SINGLE_STEP_TARGETS
        ]
        return torch.stack(log_rates, dim=1).clamp(max=0).exp()

    def _sample_token_ids(self) -> Tensor:
        """Draw tokens by priority sampling; in evaluation, return the most frequent ones."""
        priority = self.document_frequency.sqrt()
        if self.training:
            priority = priority / self.draw_uniform(priority).add_(1e-6)
        return priority.topk(min(_SAMPLED_TOKEN_COUNT, len(priority))).indices

    def _make_targets(
        self, tokens: TokenBatch, token_ids: Tensor, batch: Batch
    ) -> dict[str, Tensor]:
        """Return each target's ``(batch, loss positions, tokens)``, for leading ``token_ids``."""
        rows = tokens.to_dense(token_ids, len(self.document_frequency))
        total, decayed = tokens.accumulate_rows(rows, batch.loss_positions)
        targets = {"total": total, "decayed": decayed}
        if not self.use_forecast_targets:
            return targets

        is_present = rows[:, HISTORY_ROW_COUNT:].sign()
        positions = torch.arange(is_present.shape[1], device=rows.device)
        loss_positions = positions[batch.loss_positions]
        steps_ahead = positions - loss_positions[:, None]
        time = tokens.scaled_time
        is_near = time[:, None] <= time[:, batch.loss_positions, None] + 1
        short_term_mask = (steps_ahead == 1) | ((steps_ahead > 0) & is_near)
        step_counts = short_term_mask.to(is_present.dtype) @ is_present
        targets["short_term"] = step_counts.add_(1).log2_()
        for name in _SINGLE_STEP_TARGETS:
            # Positions that wrap around lie past the record's end, where the loss has no weight.
            later_positions = (loss_positions + _TOKEN_TARGETS[name].lookahead) % len(positions)
            targets[name] = is_present[:, later_positions, :_SAMPLED_STEP_TOKEN_COUNT]
        return targets

    def _predict_log_rates(
        self, target_name: str, encoded: Tensor, token_ids: Tensor, vectors: Tensor
    ) -> Tensor:
        log_prior = self._compute_prior_rates(target_name, token_ids).log()
        bias = self.bias[target_name][token_ids] + log_prior
        return F.linear(self.projections[target_name](encoded), vectors, bias).float()

    def _compute_prior_rates(self, target_name: str, token_ids: Tensor) -> Tensor:
        frequency = self.document_frequency[token_ids].clamp(min=_MIN_DOCUMENT_FREQUENCY)
        return _TOKEN_TARGETS[target_name].prior_rate * frequency


def compute_poisson_loss(log_rates: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Sum the Poisson negative log-likelihood over the last axis, and then with ``weights``.

    The gradient is computed explicitly, since autograd would make three times as many passes.
    """
    with torch.no_grad():
        rates = log_rates.clamp(max=_MAX_LOG_RATE).exp_()
        loss = (torch.addcmul(rates, log_rates, targets, value=-1).sum(dim=-1) * weights).sum()
        gradient = rates.sub_(targets).mul_(weights[..., None])
    surrogate = log_rates.flatten().dot(gradient.flatten())
    return loss + (surrogate - surrogate.detach())  # the value of `loss`, with that gradient
