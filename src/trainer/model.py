"""What a run trains, and its folders: the language model or its adapter, and any heads beside it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from torch import nn

from policy.adapters import Adapter
from policy.devices import pick_device
from policy.heads import Heads
from policy.loading import load_model
from policy.scorer import Scorer
from policy.source import ModelSource
from policy.tokenizer import ChatTokenizer
from policy.weights import load_weights, snapshot_model, write_weights
from trainer.config import TrainerConfig


class TrainedModel:
    def __init__(self, config: TrainerConfig, source: ModelSource, seed: int) -> None:
        self._source = source
        self._tokenizer = ChatTokenizer.load(source.path)
        device = pick_device(config.device)
        self._adapter = None if config.lora is None else Adapter(config.lora, source, device, seed)
        self.language_model = self._adapter.model if self._adapter else load_model(source.path, device)
        self.scorer = Scorer.of(self.language_model)
        self._heads: Heads | None = None

    def keep_reference(self) -> Callable[[], AbstractContextManager[Scorer]]:
        """A way to borrow the starting model later. Call it before the weights change."""
        if self._adapter is not None:
            return self._without_training
        reference = Scorer.of(copy.deepcopy(self.language_model))
        return lambda: nullcontext(reference)

    def add_heads(self, heads: Heads) -> None:
        """They go on from the starting model's, if it has heads of this kind."""
        self._heads = heads
        if heads.file_in(self._source.path).exists():
            heads.load(self._source.path)

    def parameters(self) -> dict[str, nn.Parameter]:
        heads = self._heads.named_parameters(prefix="model_heads") if self._heads else ()
        return {**dict(self.language_model.named_parameters()), **dict(heads)}

    def hand_over(self, folder: Path) -> None:
        """What an inference server needs."""
        if self._adapter is None:
            write_weights(self.language_model, folder)
        else:
            self._adapter.snapshot()(folder)
        if self._heads is not None:
            self._heads.snapshot()(folder)

    def save(self, folder: Path) -> None:
        """A folder for `from_pretrained`, which can start another run."""
        self.hand_over(folder)
        self._tokenizer.save(folder)

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the weights now. The result writes a checkpoint's `model/`."""
        weights = self._adapter.snapshot() if self._adapter else snapshot_model(self.language_model)
        writers = [weights, self._tokenizer.save]
        if self._heads is not None:
            writers.append(self._heads.snapshot())

        def write(folder: Path) -> None:
            for writer in writers:
                writer(folder)

        return write

    def load(self, folder: Path) -> None:
        if self._adapter is None:
            load_weights(self.language_model, folder)
        else:
            self._adapter.load(folder)
        if self._heads is not None:
            self._heads.load(folder)

    @contextmanager
    def _without_training(self) -> Iterator[Scorer]:
        assert self._adapter is not None
        with self._adapter.as_started():
            yield self.scorer
