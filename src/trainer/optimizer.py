"""The optimizer, its gradients, and its state in a checkpoint."""

import json
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlcore.errors import UserError
from rlcore.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from trainer.config import OptimizerConfig

_WAY_OUT = "Pass --ckpt.skip-optimizer to resume with a fresh optimizer."


class Optimizer:
    """Only the running averages are state. Every hyper-parameter comes from the config, also on a resume."""

    def __init__(self, config: OptimizerConfig, parameters: Mapping[str, nn.Parameter]) -> None:
        self._config = config
        self._parameters = {name: value for name, value in parameters.items() if value.requires_grad}
        self._inner = _build(config, list(self._parameters.values()))
        # The gradients live as long as the run: mapping them anew costs more than the update itself.
        self._gradients = [torch.zeros_like(parameter) for parameter in self._parameters.values()]
        for parameter, gradient in zip(self._parameters.values(), self._gradients, strict=True):
            parameter.grad = gradient
            # Made now, not at the first update, so that there is always a layout to hold a checkpoint to.
            self._inner.state[parameter] = _fresh_state(config, parameter)

    def zero_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)

    def gradient_norm(self) -> float:
        # In rows, because one float32 sum over a whole embedding loses digits, and runs on one thread.
        norms = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in self._gradients]
        return float(torch.linalg.vector_norm(torch.cat(norms).double()).float())

    def update(self, lr: float, gradient_norm: float) -> None:
        if 0 < self._config.max_norm < gradient_norm:
            torch._foreach_mul_(self._gradients, self._config.max_norm / gradient_norm)
        self._inner.param_groups[0]["lr"] = lr
        self._inner.step()

    def snapshot(self) -> Snapshot:
        copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in self._state().items()}
        write_header = json_snapshot(json.dumps({"type": self._config.type}))

        def write(slot: Slot) -> None:
            write_header(slot)
            file = slot.state / "optimizer.safetensors"
            try:
                save_file(copies, file)
            except SafetensorError as error:
                raise OSError(f"Cannot write {file}: {error}") from error
            # safetensors makes its files private, whatever the umask.
            file.chmod((slot.state / "state.json").stat().st_mode)

        return write

    def restore(self, slot: Slot) -> None:
        """Take on all of the saved state or, with a `UserError`, none."""
        state, saved = self._state(), self._read(slot)
        for key in sorted(state.keys() | saved.keys()):
            theirs, ours = _describe(saved.get(key)), _describe(state.get(key))
            if theirs != ours:
                raise UserError(
                    f"The saved optimizer state does not fit: {key} is {theirs} in {slot.state}, "
                    f"and {ours} in this run. {_WAY_OUT}"
                )
        for key, tensor in state.items():
            tensor.copy_(saved[key])

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._inner.state[parameter].items()
        }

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


def _build(config: OptimizerConfig, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    if config.type == "adamw":
        betas = (config.betas1, config.betas2)
        return torch.optim.AdamW(parameters, config.lr, betas, weight_decay=config.weight_decay, fused=True)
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
        "step": parameter.new_zeros(()),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
