"""What a run trains, and its folders: the language model, and any heads beside it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import nn

from policy.devices import pick_device
from policy.heads import Heads
from policy.loading import load_model
from policy.scorer import Scorer
from policy.source import ModelSource
from policy.tokenizer import ChatTokenizer
from policy.weights import load_weights, snapshot_model, write_weights
from trainer.config import TrainerConfig


class TrainedModel:
    def __init__(self, config: TrainerConfig, source: ModelSource) -> None:
        self._source = source
        self._tokenizer = ChatTokenizer.load(source.path)
        self.language_model = load_model(source.path, pick_device(config.device))
        self.scorer = Scorer.of(self.language_model)
        self._heads: Heads | None = None

    def keep_reference(self) -> Callable[[], AbstractContextManager[Scorer]]:
        """A way to borrow the starting model later. Call it before the weights change."""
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
        write_weights(self.language_model, folder)
        if self._heads is not None:
            self._heads.snapshot()(folder)

    def save(self, folder: Path) -> None:
        """A Hugging Face folder that stands alone."""
        self.hand_over(folder)
        self._tokenizer.save(folder)

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the weights now. The result writes a checkpoint's `model/`."""
        writers = [snapshot_model(self.language_model), self._tokenizer.save]
        if self._heads is not None:
            writers.append(self._heads.snapshot())

        def write(folder: Path) -> None:
            for writer in writers:
                writer(folder)

        return write

    def load(self, folder: Path) -> None:
        load_weights(self.language_model, folder)
        if self._heads is not None:
            self._heads.load(folder)
