"""The optimizer, its gradients, and its state in a checkpoint."""

import json
import math
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..core.errors import UserError
from ..core.memory import LARGEST_REUSED_BYTES
from ..core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from ..model.files.shards import fill, is_sharded, own_rows
from .communicator import ALONE, Communicator
from .config import OptimizerConfig

_WAY_OUT = "Pass --ckpt.skip-optimizer to resume with a fresh optimizer."


class Optimizer:
    """Only the running averages are state. Every hyper-parameter comes from the config, also on a resume."""

    def __init__(
        self,
        config: OptimizerConfig,
        parameters: Mapping[str, nn.Parameter],
        communicator: Communicator = ALONE,
        ignored: tuple[str, ...] = (),
    ) -> None:
        """This rank's rows of a sharded parameter are updated as a plain tensor, by the fused kernel.

        Saved state is `ignored` if its name begins so.
        """
        self._config, self._communicator, self._ignored = config, communicator, ignored
        self._state: dict[str, Tensor] = {}
        self._whole: list[Tensor] = []
        self._shard_gradients: list[Tensor] = []
        states = {}
        for name, parameter in parameters.items():
            if not parameter.requires_grad:
                continue
            # Made now, not at the first update, so that there is always a layout to hold a checkpoint to.
            state = _fresh_state(config, parameter)
            self._state |= {f"{name}.{kind}": tensor for kind, tensor in state.items()}
            rows = own_rows(parameter)
            states[rows] = {kind: own_rows(tensor) for kind, tensor in state.items()}
            if is_sharded(parameter):
                parameter.grad = torch.zeros_like(parameter)
                rows.grad = own_rows(parameter.grad)
                self._shard_gradients.append(rows.grad)
            else:
                self._whole.append(parameter)
        self._inner = _build(config, list(states))
        self._inner.state.update(states)

    def zero_gradients(self) -> None:
        """Small ones are let go: the first backward pass makes them anew, where its activations were."""
        kept = list(self._shard_gradients)
        for parameter in self._whole:
            if parameter.nbytes < LARGEST_REUSED_BYTES:
                parameter.grad = None
            else:
                kept.append(_dense_gradient(parameter))
        if kept:
            torch._foreach_zero_(kept)

    def drop_gradients(self) -> None:
        for parameter in self._whole:
            parameter.grad = None

    def finish_gradient(self) -> float:
        """Sum what FSDP has not summed over the ranks, and return the whole gradient's norm."""
        gradients = [_dense_gradient(parameter) for parameter in self._whole]
        self._communicator.all_reduce(gradients)
        # Rank 0's figure for what all hold, so that hosts which round differently still decide alike.
        whole = _norm(gradients) if self._communicator.rank == 0 else 0.0
        norms = self._communicator.all_gather(math.hypot(whole, _norm(self._shard_gradients)))
        return float(torch.tensor(math.hypot(*norms), dtype=torch.float64).float())

    def update(self, lr: float, gradient_norm: float) -> None:
        if 0 < self._config.max_norm < gradient_norm:
            gradients = [*map(_dense_gradient, self._whole), *self._shard_gradients]
            torch._foreach_mul_(gradients, self._config.max_norm / gradient_norm)
        self._inner.param_groups[0]["lr"] = lr
        self._inner.step()

    @torch.no_grad()
    def has_finite_weights(self) -> bool:
        """On every rank. Weights whose squares overflow would overflow the next pass too."""
        own = _norm(self._inner.param_groups[0]["params"])
        return all(map(math.isfinite, self._communicator.all_gather(own)))

    def snapshot(self) -> Snapshot:
        copies = self._communicator.copy_share(self._state)
        write_header = json_snapshot(json.dumps({"type": self._config.type}))

        def write(slot: Slot) -> None:
            if self._communicator.rank == 0:
                write_header(slot)
            slot.state.mkdir(parents=True, exist_ok=True)
            file = slot.state / self._communicator.file_name("optimizer")
            # safetensors makes its files private, whatever the umask.
            file.touch()
            mode = file.stat().st_mode
            try:
                save_file(copies, file)
            except SafetensorError as error:
                raise OSError(f"Cannot write {file}: {error}") from error
            file.chmod(mode)

        return write

    def restore(self, slot: Slot) -> None:
        """Take on all of the saved state or, with a `UserError`, none."""
        state = self._state
        saved = {key: tensor for key, tensor in self._read(slot).items() if not key.startswith(self._ignored)}
        for key in sorted(state.keys() | saved.keys()):
            theirs, ours = _describe(saved.get(key)), _describe(state.get(key))
            if theirs != ours:
                raise UserError(
                    f"The saved optimizer state does not fit: {key} is {theirs} in {slot.state}, "
                    f"and {ours} in this run. {_WAY_OUT}"
                )
        for key, tensor in state.items():
            fill(tensor, saved[key])

    def _read(self, slot: Slot) -> dict[str, Tensor]:
        try:
            saved_type = json.loads(read_json_snapshot(slot))["type"]
            if saved_type != self._config.type:
                raise UserError(
                    f"The checkpoint's optimizer is {saved_type}, and this run's is {self._config.type}. "
                    f"{_WAY_OUT}"
                )
            shards = sorted(slot.state.glob("*.safetensors"))
            return {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(
                f"Cannot read the optimizer state in {slot.state}: {error}. {_WAY_OUT}"
            ) from error


def _dense_gradient(parameter: Tensor) -> Tensor:
    """Zeros for a parameter that no pass reached, whose momentum and decay still apply."""
    parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    return parameter.grad


def _norm(tensors: list[Tensor]) -> float:
    # In rows, because one float32 sum over a whole embedding loses digits, and runs on one thread.
    norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return float(torch.linalg.vector_norm(torch.cat(norms).double())) if norms else 0.0


def _build(config: OptimizerConfig, parameters: list[Tensor]) -> torch.optim.Optimizer:
    if config.type == "adamw":
        betas = (config.betas1, config.betas2)
        return torch.optim.AdamW(parameters, config.lr, betas, config.eps, config.weight_decay, fused=True)
    return torch.optim.SGD(
        parameters,
        config.lr,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        nesterov=config.nesterov and config.momentum > 0,
        fused=True,
    )


def _fresh_state(config: OptimizerConfig, parameter: Tensor) -> dict[str, Tensor]:
    if config.type == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    return {
        "step": torch.zeros((), device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
