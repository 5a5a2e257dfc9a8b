"""Small networks on a model's last hidden state, and their files beside the model's own."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..core.errors import UserError, first_line

# A folder of their own, because vLLM takes every safetensors file beside config.json for the model's.
HEADS_FOLDER = "model_heads"


class Perceptron(nn.Module):
    """d -> 2d -> outputs. It starts at 0 for every input, so that an untrained head says nothing."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.inner = nn.Linear(width, 2 * width)
        self.outer = nn.Linear(2 * width, outputs)
        nn.init.zeros_(self.outer.weight)
        nn.init.zeros_(self.outer.bias)

    def features(self, states: Tensor) -> Tensor:
        return torch.relu(self.inner(states))

    def forward(self, states: Tensor) -> Tensor:
        outputs: Tensor = self.outer(self.features(states))
        return outputs

    def at(self, features: Tensor, outputs: Tensor) -> Tensor:
        """One chosen output for each row, without computing the others."""
        weights = self.outer.weight.index_select(0, outputs)
        return (features * weights).sum(dim=1) + self.outer.bias.index_select(0, outputs)


class Heads(nn.Module):
    file_name: ClassVar[str]

    @classmethod
    def file_in(cls, folder: Path) -> Path:
        return folder / HEADS_FOLDER / cls.file_name

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the weights now. The result writes them into a model's folder."""
        tensors = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        content = save(tensors, self._metadata())

        def write(folder: Path) -> None:
            self.file_in(folder).parent.mkdir(parents=True, exist_ok=True)
            self.file_in(folder).write_bytes(content)

        return write

    def load(self, folder: Path) -> dict[str, str]:
        """Take on all the weights in a model's folder or, with a `UserError`, none. Returns the metadata."""
        path = self.file_in(folder)
        try:
            opened: Any = safe_open(path, "pt")
            found = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read the heads in {path}: {first_line(error)}") from error
        if {n: t.shape for n, t in found.items()} != {n: t.shape for n, t in self.state_dict().items()}:
            raise UserError(f"The heads in {path} were made for a model of another size.")
        if not all(tensor.sum().isfinite() for tensor in found.values()):
            raise UserError(f"The heads in {path} hold numbers that are not finite.")
        self.load_state_dict(found)
        return dict(opened.metadata() or {})

    def _metadata(self) -> dict[str, str] | None:
        return None


class ValueHead(Heads):
    """PPO's estimate of the return from each state."""

    file_name = "value.safetensors"

    def __init__(self, width: int) -> None:
        super().__init__()
        self.v = Perceptron(width, 1)

    def forward(self, states: Tensor) -> Tensor:
        values: Tensor = self.v(states)
        return values[:, 0]


class Decoding(BaseModel, frozen=True, allow_inf_nan=False):
    """How ILQL's heads steer sampling. It travels with them, so a server needs only the folder."""

    beta: float = Field(ge=0)
    top_k: int = Field(ge=1)


class ILQLHeads(Heads):
    """One V head, two vocabulary-wide Q heads, and a slowly moving copy of each Q head."""

    file_name = "ilql.safetensors"

    def __init__(self, width: int, vocabulary: int, decoding: Decoding) -> None:
        super().__init__()
        self.decoding = decoding
        self.v = Perceptron(width, 1)
        self.q = nn.ModuleList(Perceptron(width, vocabulary) for _ in range(2))
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)

    @classmethod
    def read(cls, folder: Path, width: int, vocabulary: int) -> Self:
        """The heads in a model's folder, with the decoding that they were saved with."""
        with torch.random.fork_rng([]):
            heads = cls(width, vocabulary, Decoding(beta=0, top_k=1))
        metadata = heads.load(folder)
        try:
            heads.decoding = Decoding.model_validate_json(metadata.get("decoding", ""))
        except ValueError:
            raise UserError(f"{cls.file_in(folder)} does not say how to decode with it.") from None
        return heads

    def advantages(self, states: Tensor) -> Tensor:
        """For each state and each token, the smaller target Q less V."""
        first, second = (head(states) for head in self.target_q)
        advantages: Tensor = torch.minimum(first, second) - self.v(states)
        return advantages

    @torch.no_grad()
    def move_targets(self, rate: float) -> None:
        for target, source in zip(self.target_q.parameters(), self.q.parameters(), strict=True):
            target.lerp_(source, rate)

    def _metadata(self) -> dict[str, str]:
        # One key, because safetensors writes several in no fixed order.
        return {"decoding": self.decoding.model_dump_json()}
