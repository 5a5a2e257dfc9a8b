"""What a run trains, and its folders: the language model or its adapter, and any heads beside it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from ..model.adapters import Adapter
from ..model.blocks import checkpoint_activations
from ..model.devices import pick_dtype
from ..model.experts import find_experts, is_experts
from ..model.files.side_files import for_adapter, read_side_files, write_side_files
from ..model.files.source import ModelSource
from ..model.heads import Heads
from ..model.kernels.experts import train_experts_in
from ..model.kernels.fused import fuse_layers
from ..model.kernels.linear import speed_up_linears
from ..model.kernels.logprobs import Head
from ..model.kernels.rounded_head import RoundedHead
from ..model.kernels.tree_attention import BLOCK_NODES
from ..model.loading import empty_model, model_width, towers_of
from ..model.original import Original
from ..model.precision import dither, round_embeddings, widened
from ..model.scorer import Scorer
from ..model.sinks import fuse_sinks
from ..model.tokenizer import ChatTokenizer
from ..model.tree_support import largest_tree, takes_blocks
from ..model.weights import load_weights, named_weights
from .communicator import Communicator
from .config import TrainerConfig
from .handover import HandOver, WeightWriter


class TrainedModel:
    def __init__(
        self,
        config: TrainerConfig,
        source: ModelSource,
        seed: int,
        communicator: Communicator,
        *,
        needs_reference: bool,
    ) -> None:
        self._source, self._communicator = source, communicator
        tokenizer = ChatTokenizer.load(source.path)
        self._device = communicator.device(config.device)
        self._dtype = pick_dtype(config.dtype, self._device, lambda: model_width(source.path))
        self._adapter, self._original = None, None
        if config.lora is None:
            self.language_model = communicator.load(source.path, self._device, torch.float32)
            self._freeze_routing_state()
            self._original = Original(self.language_model, source.path, tokenizer.end_token_ids)
            self._writer = WeightWriter(self.language_model, self._original, communicator.rank)
        else:
            self._adapter = Adapter(config.lora, source, self._device, seed, self._dtype, communicator.load)
            self.language_model = self._adapter.model
            files = read_side_files(source.path, tokenizer.end_token_ids)
            self._adapter_files = for_adapter(files, tokenizer.class_name)
        # Probed on the starting model, so that a resumed run takes the same path as its twin.
        held_in = self._dtype if self._adapter else torch.float32
        self._pass_tokens = config.pass_tokens
        scorer, self.largest_tree = self._probe(self.language_model, held_in)
        self.reference = self._keep_reference(scorer) if needs_reference else None
        """A way to borrow the starting model."""
        if config.activation_checkpointing:
            checkpoint_activations(self.language_model)
        self.scorer = self._place(scorer)
        if self._adapter is None and self._dtype == torch.bfloat16:
            dither(self.language_model)
        self._heads: Heads | None = None

    def load_frozen(self, source: ModelSource) -> tuple[Scorer, int]:
        """Another model, placed as this one is, and the largest tree that it takes."""
        model = self._communicator.load(source.path, self._device, self._dtype).requires_grad_(False)
        scorer, tree_size = self._probe(model, self._dtype)
        return self._place(scorer), tree_size

    def add_heads(self, heads: Heads) -> None:
        """They go on from the starting model's, if it has heads of this kind."""
        self._heads = heads
        if heads.file_in(self._source.path).exists():
            heads.load(self._source.path)

    def parameters(self) -> dict[str, nn.Parameter]:
        heads = self._heads.named_parameters(prefix="model_heads") if self._heads else ()
        return {**dict(self.language_model.named_parameters()), **dict(heads)}

    def once_trained(self) -> tuple[str, ...]:
        """How the names begin of what is frozen or left out, and release bd49dfd kept optimizer state for."""
        model = self.language_model
        if self._adapter is None:
            names = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        else:
            names = [name for name, module in model.named_modules() if is_experts(module)]
        return (*towers_of(model), *(f"{name}." for name in names))

    def use_scratch(self, folder: Path) -> None:
        if self._original is not None:
            self._original.keep_in(folder)

    def hand_over(self, folder: Path, how: HandOver) -> None:
        """What an inference server needs."""
        if self._adapter is None:
            self._writer.write(folder, how)
        for write in self._snapshot_extras():
            write(folder)

    def save(self, folder: Path) -> None:
        """A folder for `from_pretrained`, which can start another run."""
        self._folder_writer(copies=self._communicator.shards)(folder)

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the weights now. The result writes a checkpoint's `model/`."""
        return self._folder_writer(copies=True)

    def load(self, folder: Path) -> None:
        if self._adapter is None:
            load_weights(self.language_model, folder)
        else:
            self._adapter.load(folder)
        if self._heads is not None:
            self._heads.load(folder)

    def _folder_writer(self, *, copies: bool) -> Callable[[Path], None]:
        writers = self._snapshot_extras()
        if self._original is not None:
            writers.append(self._weights_writer(self._original, copies=copies))
        elif self._communicator.rank == 0:
            writers.append(partial(write_side_files, self._adapter_files))

        def write(folder: Path) -> None:
            for writer in writers:
                writer(folder)

        return write

    def _weights_writer(self, original: Original, *, copies: bool) -> Callable[[Path], None]:
        ranks, tensors = self._communicator, named_weights(self.language_model)
        tensors = ranks.copy_share(tensors) if copies else tensors
        layout = original.layout(tensors, is_first=ranks.rank == 0)
        file = original.file_name(ranks.file_name("model"))
        sizes = dict(ranks.all_gather((file, layout.sizes)))

        def write(folder: Path) -> None:
            if tensors:  # With more ranks than layers, some have no share.
                original.write_trained(folder / file, layout, tensors)
            if ranks.rank == 0:
                original.write_rest(folder, sizes)

        return write

    def _snapshot_extras(self) -> list[Callable[[Path], None]]:
        """Every rank holds these whole, and the first writes them."""
        extras = (self._adapter, self._heads) if self._communicator.rank == 0 else ()
        return [extra.snapshot() for extra in extras if extra is not None]

    def _freeze_routing_state(self) -> None:
        """Some families' balancing biases are frozen parameters. Loading thaws them, and they would decay."""
        if find_experts(self.language_model):
            for name, parameter in empty_model(self._source.path).named_parameters():
                if not parameter.requires_grad:
                    self.language_model.get_parameter(name).requires_grad_(False)

    def _probe(self, model: PreTrainedModel, held_in: torch.dtype) -> tuple[Scorer, int]:
        with self._communicator.probing(model), widened(held_in):
            scorer, nodes = Scorer.of(model), BLOCK_NODES[self._device.type]
            fuse_sinks(scorer)
            tree_size = largest_tree(scorer)
            scorer = replace(scorer, routes_rows=tree_size > 0)
            if min(tree_size, self._pass_tokens) > nodes and takes_blocks(scorer):
                scorer = replace(scorer, block_nodes=nodes)
        return scorer, tree_size

    def _keep_reference(self, policy: Scorer) -> Callable[[], AbstractContextManager[Scorer]]:
        if self._adapter is not None:
            return self._without_training
        twin = self._communicator.load(self._source.path, self._device, self._dtype).requires_grad_(False)
        twin.set_attn_implementation(policy.model.config._attn_implementation)
        linear = policy.head.linear and twin.get_output_embeddings()
        reference = self._place(
            replace(policy, model=twin, head=Head(linear, policy.head.scale, policy.head.cap))
        )
        return lambda: nullcontext(reference)

    def _place(self, scorer: Scorer) -> Scorer:
        if self._device.type == "cpu":  # Not the weights' device: a sharded model's are still on the host.
            speed_up_linears(scorer.model, but=scorer.head.linear)
            fuse_layers(scorer.model)
        train_experts_in(scorer.model, self._dtype)
        if self._dtype != torch.float32:
            round_embeddings(scorer.model, self._dtype)
            if (head := scorer.head).linear is not None:
                scorer = replace(scorer, head=RoundedHead(head.linear, head.scale, head.cap))
        return self._communicator.place(replace(scorer, dtype=self._dtype))

    @contextmanager
    def _without_training(self) -> Iterator[Scorer]:
        assert self._adapter is not None
        with self._adapter.as_started():
            yield self.scorer
