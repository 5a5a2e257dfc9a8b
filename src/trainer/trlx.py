"""The classes that `rl` exports under trlX's names: pipelines, and stores that can be saved."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate

from ..core.errors import UserError
from ..core.records import Trace
from ..core.stateful import Slot, Snapshot

T = TypeVar("T")

Prepare = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class PPORLElement:
    """A query and its response. Every tensor after the query has one value for each response token."""

    query_tensor: Tensor
    response_tensor: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    action_mask: Tensor | None = None
    """False for the tokens that the environment wrote. Unset means that the policy wrote them all."""
    advantages: Tensor | None = None
    """With `returns`, worked out on the whole episode, of which this may be one window."""
    returns: Tensor | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name in ("logprobs", "values", "rewards", "action_mask", "advantages", "returns"):
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape != self.response_tensor.shape:
                raise ValueError(f"{name} needs one value for each token of response_tensor.")


@dataclass(frozen=True, eq=False)
class PPORLBatch:
    """Queries are padded on the left, and all else on the right."""

    query_tensors: Tensor
    response_tensors: Tensor
    logprobs: Tensor
    values: Tensor
    rewards: Tensor
    attention_mask: Tensor
    """Over each query and its response, side by side."""
    action_mask: Tensor
    advantages: Tensor | None
    returns: Tensor | None
    temperatures: tuple[float, ...]

    @classmethod
    def collate(cls, pad_token_id: int, elements: Sequence[PPORLElement]) -> Self:
        queries, responses = [e.query_tensor for e in elements], [e.response_tensor for e in elements]
        masks = [_all_true(e.response_tensor) if e.action_mask is None else e.action_mask for e in elements]
        attended = [pad([_all_true(q) for q in queries], left=True), pad([_all_true(r) for r in responses])]
        return cls(
            query_tensors=pad(queries, pad_token_id, left=True),
            response_tensors=pad(responses, pad_token_id),
            logprobs=pad([element.logprobs for element in elements]),
            values=pad([element.values for element in elements]),
            rewards=pad([element.rewards for element in elements]),
            attention_mask=torch.cat(attended, dim=1),
            action_mask=pad(masks).bool(),
            advantages=_pad_if_given([element.advantages for element in elements]),
            returns=_pad_if_given([element.returns for element in elements]),
            temperatures=tuple(element.temperature for element in elements),
        )


@dataclass(frozen=True, eq=False)
class ILQLElement:
    """One episode. Action i is the token after position `actions_ixs[i]`, and earns `rewards[i]`."""

    input_ids: Tensor
    attention_mask: Tensor
    rewards: Tensor
    states_ixs: Tensor
    """The position of each action's state, and then of the last state."""
    actions_ixs: Tensor
    dones: Tensor
    """For each state, 1 while the episode is alive."""
    label: str = ""
    """Any text by which to tell where the episode came from."""

    def __post_init__(self) -> None:
        actions = len(self.actions_ixs)
        if self.attention_mask.shape != self.input_ids.shape:
            raise ValueError("attention_mask needs one value for each token of input_ids.")
        if (len(self.rewards), len(self.states_ixs), len(self.dones)) != (actions, actions + 1, actions + 1):
            raise ValueError("rewards needs one value for each action, and states_ixs and dones one more.")

    @classmethod
    def of(cls, trace: Trace, reward: float, label: str = "") -> Self:
        """An episode whose actions are the trainable tokens, with the reward on the last of them."""
        input_ids, acted = torch.tensor(trace.token_ids), torch.tensor(trace.trainable).nonzero()[:, 0]
        states = torch.cat([acted - 1, acted[-1:]])
        rewards, dones = torch.zeros(len(acted)), torch.ones_like(states)
        rewards[-1], dones[-1] = reward, 0
        return cls(input_ids, _all_true(input_ids), rewards, states, states[:-1], dones, label)

    def trace(self) -> Trace:
        return _trace_of(self.input_ids, self.actions_ixs)


@dataclass(frozen=True, eq=False)
class ILQLBatch:
    """Padded on the right with zeros, so `dones[:, :-1]` marks the real actions."""

    input_ids: Tensor
    attention_mask: Tensor
    rewards: Tensor
    states_ixs: Tensor
    actions_ixs: Tensor
    dones: Tensor
    labels: tuple[str, ...]

    @classmethod
    def collate(cls, elements: Sequence[ILQLElement]) -> Self:
        return cls(
            input_ids=pad([element.input_ids for element in elements]),
            attention_mask=pad([element.attention_mask for element in elements]),
            rewards=pad([element.rewards for element in elements]),
            states_ixs=pad([element.states_ixs for element in elements]),
            actions_ixs=pad([element.actions_ixs for element in elements]),
            dones=pad([element.dones for element in elements]),
            labels=tuple(element.label for element in elements),
        )

    def trace(self, row: int) -> Trace:
        token_ids = self.input_ids[row][self.attention_mask[row].bool()]
        return _trace_of(token_ids, self.actions_ixs[row][self.dones[row, :-1].bool()])


def _trace_of(token_ids: Tensor, actions_ixs: Tensor) -> Trace:
    trainable = torch.zeros_like(token_ids, dtype=torch.bool)
    trainable[actions_ixs + 1] = True
    return Trace(tuple(token_ids.tolist()), tuple(trainable.tolist()), (0.0,) * len(token_ids))


def pad(rows: list[Tensor], value: int = 0, *, left: bool = False) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left" if left else "right")


def _pad_if_given(rows: Sequence[Tensor | None]) -> Tensor | None:
    given = [row for row in rows if row is not None]
    return pad(given) if len(given) == len(rows) else None


def _all_true(like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.bool)


class BasePipeline(Dataset[T]):
    """Write `__len__` and `__getitem__`, and `collate` if torch's own will not do."""

    def __len__(self) -> int:
        raise NotImplementedError

    def collate(self, elements: list[T]) -> Any:
        return default_collate(elements)

    def create_loader(
        self,
        batch_size: int,
        shuffle: bool = False,
        prep_fn: Prepare | None = None,
        num_workers: int = 0,
        *,
        drop_last: bool = False,
        seed: int | None = None,
        start: int = 0,
    ) -> DataLoader[T]:
        """`prep_fn` gets each collated batch, and the loader yields what it returns.

        A `seed` fixes the shuffled order, and `start` skips that many elements of the order. With the two,
        a reader goes on where it stopped. Without a seed, each pass is shuffled anew.
        """
        reshuffles = shuffle and seed is None
        if reshuffles and start:
            raise ValueError("start needs a seed, or there is no order to go on in.")
        generator = None if reshuffles else torch.Generator().manual_seed(seed or 0)
        order: Sequence[int] = range(start, len(self))
        if shuffle and not reshuffles:
            order = torch.randperm(len(self), generator=generator)[start:].tolist()
        return DataLoader(
            self,
            batch_size,
            shuffle=reshuffles and len(self) > 0,
            sampler=None if reshuffles else order,
            num_workers=num_workers,
            collate_fn=_Collate(self.collate, prep_fn),
            drop_last=drop_last,
            generator=generator,
        )


@dataclass(frozen=True)
class _Collate:
    collate: Prepare
    prepare: Prepare | None

    def __call__(self, elements: list[Any]) -> Any:
        batch = self.collate(elements)
        return batch if self.prepare is None else self.prepare(batch)


class PromptPipeline(BasePipeline[dict[str, Any]]):
    """Prompts as token ids, cut from the right to `max_prompt_length`.

    A prompt is text, a list of token ids, or a dict with either under `prompt` and any further keys.
    """

    def __init__(self, prompts: Iterable[Any], max_prompt_length: int, tokenizer: Any) -> None:
        if max_prompt_length < 1:
            raise ValueError(f"max_prompt_length must be 1 or more, not {max_prompt_length}.")
        self._pad_token_id: int = getattr(tokenizer, "pad_token_id", None) or 0
        self._prompts = []
        for given in prompts:
            extras = dict(given) if isinstance(given, Mapping) else {"prompt": given}
            ids = extras.pop("prompt")
            if isinstance(ids, str):
                ids = tokenizer.encode(ids, add_special_tokens=False)
            ids = [int(token) for token in ids[:max_prompt_length]]
            self._prompts.append({**extras, "input_ids": ids, "attention_mask": [1] * len(ids)})

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._prompts[index]

    def collate(self, elements: list[dict[str, Any]]) -> dict[str, Any]:
        """Padded on the left, ready for generation. Further keys become lists."""

        def padded(key: str, value: int) -> Tensor:
            return pad([torch.tensor(each[key], dtype=torch.long) for each in elements], value, left=True)

        keys = dict.fromkeys(key for element in elements for key in element)
        return {
            **{key: [element.get(key) for element in elements] for key in keys},
            "input_ids": padded("input_ids", self._pad_token_id),
            "attention_mask": padded("attention_mask", 0),
        }


class BaseRolloutStore(BasePipeline[T]):
    """Holds the latest `capacity` elements, or with -1 all of them. Do not change an element once pushed."""

    element_type: type[T] | None = None
    """A dataclass of tensors and JSON values. A store that names one takes no other, and can be saved."""

    def __init__(self, capacity: int = -1) -> None:
        if capacity < 1 and capacity != -1:
            raise ValueError(f"capacity must be 1 or more, or -1 for no limit, not {capacity}.")
        self.capacity = capacity
        self.history: list[T] = []

    def __len__(self) -> int:
        return len(self.history)

    def __getitem__(self, index: int) -> T:
        return self.history[index]

    def push(self, exps: Iterable[T]) -> None:
        """Add elements. Beyond the capacity, the oldest go."""
        added = list(exps)
        for element in added:
            if self.element_type is not None and not isinstance(element, self.element_type):
                raise TypeError(
                    f"The store holds {self.element_type.__name__}, not {type(element).__name__}."
                )
        self.history += added
        if self.capacity != -1:
            del self.history[: -self.capacity]

    def clear_history(self) -> None:
        self.history = []

    def save(self, folder: Path | str) -> None:
        _write(self.history, self._saved_type(), Path(folder))

    def load(self, folder: Path | str) -> None:
        """Hold what `save` wrote, and nothing else."""
        try:
            elements = _read(self._saved_type(), Path(folder))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"Cannot read the store in {folder}: {error}") from error
        self.clear_history()
        self.push(elements)

    def snapshot(self) -> Snapshot:
        elements, kind = list(self.history), self._saved_type()
        return lambda slot: _write(elements, kind, slot.state)

    def restore(self, slot: Slot) -> None:
        self.load(slot.state)

    def _saved_type(self) -> type[T]:
        if self.element_type is None:
            raise TypeError(f"{type(self).__name__} needs an element_type to be saved or loaded.")
        return self.element_type


class PPORolloutStorage(BaseRolloutStore[PPORLElement]):
    element_type = PPORLElement

    def __init__(self, pad_token_id: int, capacity: int = -1) -> None:
        super().__init__(capacity)
        self.pad_token_id = pad_token_id

    def collate(self, elements: list[PPORLElement]) -> PPORLBatch:
        return PPORLBatch.collate(self.pad_token_id, elements)


class ILQLRolloutStorage(BaseRolloutStore[ILQLElement]):
    element_type = ILQLElement

    def collate(self, elements: list[ILQLElement]) -> ILQLBatch:
        return ILQLBatch.collate(elements)

    def create_loader(
        self,
        batch_size: int,
        shuffle: bool = True,
        prep_fn: Prepare | None = None,
        num_workers: int = 0,
        *,
        drop_last: bool = True,
        seed: int | None = None,
        start: int = 0,
    ) -> DataLoader[ILQLElement]:
        """As for any pipeline, but by default it shuffles and leaves out a short last batch."""
        return super().create_loader(
            batch_size, shuffle, prep_fn, num_workers, drop_last=drop_last, seed=seed, start=start
        )


def _write(elements: Sequence[Any], kind: Any, folder: Path) -> None:
    """The tensors of one field and type lie end to end, since a file's list of tensors has a size limit."""
    runs: dict[str, list[Tensor]] = {}
    rows = []
    for element in elements:
        row: dict[str, Any] = {"values": {}, "tensors": {}}
        for name in (field.name for field in fields(kind)):
            value = getattr(element, name)
            if isinstance(value, Tensor):
                run = f"{name}:{value.dtype}"
                runs.setdefault(run, []).append(value.detach().cpu().flatten())
                row["tensors"][run] = list(value.shape)
            else:
                row["values"][name] = value
        rows.append(row)
    folder.mkdir(parents=True, exist_ok=True)
    joined = {run: torch.cat(parts) for run, parts in runs.items()}
    (folder / "elements.safetensors").write_bytes(save(joined))
    (folder / "elements.json").write_text(json.dumps({"type": kind.__name__, "rows": rows}), encoding="utf-8")


def _read(kind: type[T], folder: Path) -> list[T]:
    saved = json.loads((folder / "elements.json").read_bytes())
    if saved["type"] != kind.__name__:
        raise ValueError(f"it holds {saved['type']}, not {kind.__name__}.")
    runs = load((folder / "elements.safetensors").read_bytes())
    taken = dict.fromkeys(runs, 0)

    def take(run: str, shape: list[int]) -> Tensor:
        start = taken[run]
        taken[run] += torch.Size(shape).numel()
        if taken[run] > len(runs[run]):
            raise ValueError("its two files do not belong together.")
        return runs[run][start : taken[run]].view(shape)

    return [
        kind(**row["values"], **{run.split(":")[0]: take(run, size) for run, size in row["tensors"].items()})
        for row in saved["rows"]
    ]
