"""Seeded initialisation, random draws and stored weights, for every network.

Nothing here sets process-wide state, such as the default dtype or the global generator, so nothing
needs a lock. Instead, every new tensor states its dtype, and every draw its generator.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sklearn_caat._networks._device import CPU, reset_torch_modes


class SeededInitMode(TorchFunctionMode):
    """Layers that this thread builds in the block are float32, and initialised from ``seed``."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator(CPU).manual_seed(seed)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        options = dict(kwargs or {})
        if "generator" in options:  # every random function of `nn.init` passes it
            options["generator"] = self.generator
        if func in (torch.empty, torch.zeros, torch.ones) and options.get("dtype") is None:
            options["dtype"] = torch.float32
        return func(*args, **options)


class StochasticModule(nn.Module):
    """A module that draws random numbers in training, from the generator of `set_generator`."""

    generator: torch.Generator | None = None

    def draw_uniform(self, like: Tensor) -> Tensor:
        """Return values in [0, 1), with the shape, dtype and device of ``like``."""
        return torch.empty_like(like).uniform_(generator=self.generator)


def set_generator(network: nn.Module, generator: torch.Generator | None) -> None:
    """Make every `StochasticModule` in ``network`` draw from ``generator``."""
    for module in network.modules():
        if isinstance(module, StochasticModule):
            module.generator = generator


class Dropout(StochasticModule):
    """Equivalent to `nn.Dropout`, which can draw only from the global generator."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.keep_probability = 1 - probability

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.keep_probability == 1:
            return x
        keep_mask = torch.empty_like(x).bernoulli_(self.keep_probability, generator=self.generator)
        return x * keep_mask.div_(self.keep_probability)


class StoredModule(nn.Module):
    """A network that is stored as its constructor's arguments and NumPy weights.

    A subclass passes those arguments on to ``__init__``, and is decorated with `register_storable`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def to_state(self) -> dict[str, object]:
        weights = {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}
        return {"arguments": self.arguments, "weights": weights}

    @classmethod
    def from_state(
        cls, arguments: Mapping[str, object], weights: Mapping[str, NDArray[np.floating]]
    ) -> Self:
        with reset_torch_modes(), SeededInitMode(0):
            network = cls(**arguments)
            network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return network.eval()
