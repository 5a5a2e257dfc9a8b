"""Datasets that make their own DataLoaders."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from trainer.elements import pad

T = TypeVar("T")
Prepare = Callable[[Any], Any]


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
