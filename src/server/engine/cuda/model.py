"""A model whose passes are padded to a few sizes, each of which is captured once as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ....core.memory import collector_paused
from ....model.devices import send
from ....model.recurrent import without_kernels
from ..batched import BlockModel
from ..forward.attention import BlockStore
from ..forward.layers import Linear
from ..forward.prefixes import BLOCK_SIZE, Fork, Node
from ..forward.states import ZERO_SLOT, Strand
from .attention import AttentionTrial, PagedPass, PagedStore
from .experts import use_expert_kernels
from .layers import KernelLinear, use_kernels
from .layout import PassLayout, pack
from .recurrent import KernelRoute, fuse_gated_norms

# Multiples of 16, so that every size has the same alignment, for which Triton compiles the same code.
_PASS_ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_PASS_KEYS = 1 << 26


class Graphs:
    """CUDA graphs that share their working memory. They run one at a time, and leave no result in it."""

    def __init__(self) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(self, rows: int, work: Callable[[], None], *, is_trial: bool) -> None:
        """`work` must do no harm if it is repeated."""
        if rows not in self._graphs:
            # A first run compiles the kernels and takes the cache's memory, which a capture could not.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()
            graph = torch.cuda.CUDAGraph()
            with (
                collector_paused(),  # Freeing an old graph would end the capture.
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
                _refusing_syncs() if is_trial else nullcontext(),
            ):
                work()
            self._graphs[rows] = graph
        self._graphs[rows].replay()


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """A model that waits for the GPU must fail in torch. If CUDA ended the capture, later work would fail."""
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class _GraphStore(PagedStore):
    """The cache, with the graphs that hold its addresses and their buffers. They are freed together."""

    def __init__(self, blocks: int, slots: int) -> None:
        super().__init__(blocks, slots)
        self.sizes: set[int] = set()
        """Those that `graphs` has captured."""
        self.graphs: Graphs | None = None
        self.captured: object = None
        self.inputs = self.logits = torch.empty(0)


class GraphModel(BlockModel):
    def __init__(self, model: PreTrainedModel, most_wanted: int) -> None:
        """A pass gives logits after at most `most_wanted` of its rows."""
        super().__init__(model)
        self._most_wanted = next((rows for rows in _PASS_ROWS if rows >= most_wanted), _PASS_ROWS[-1])
        if isinstance(head := model.get_output_embeddings(), KernelLinear):
            head.output_dtype = torch.float32

    def _swap_layers(self, model: PreTrainedModel) -> dict[str, Linear]:
        use_expert_kernels(model)
        fuse_gated_norms(model)
        return use_kernels(model)

    def new_store(self, blocks: int, slots: int = 0) -> BlockStore:
        return _GraphStore(blocks, slots)

    def is_full(self, tokens: int, keys: int) -> bool:
        return tokens >= _PASS_ROWS[-1] or keys >= _PASS_KEYS

    def run(
        self,
        store: BlockStore,
        nodes: Sequence[Node],
        forks: Sequence[Fork],
        wanted: Sequence[int],
        strands: Sequence[Strand] = (),
    ) -> Tensor:
        rows = next(rows for rows in _PASS_ROWS if rows >= len(nodes))
        return self._replay(store, pack(nodes, forks, wanted, rows, strands), rows)[: len(wanted)].clone()

    def check(self, nodes: Sequence[Node]) -> None:
        """The attention kernel must be right, and the smallest pass must agree with the largest."""
        store, wanted, rows = self.new_store(1, 1), range(len(nodes)), _PASS_ROWS[-1]
        zeros = torch.zeros(_PASS_ROWS[0], dtype=torch.int64, device=self._device)
        with torch.cuda.device_of(zeros), without_kernels():
            self._forward(AttentionTrial(), None, zeros, zeros, zeros)
        strands = [Strand(0, len(nodes), ZERO_SLOT)]
        largest = self._replay(store, pack(nodes, [], wanted, rows, strands), rows, is_trial=True)
        if not torch.equal(largest[: len(nodes)].clone(), self.run(store, nodes, [], wanted, strands)):
            raise NotImplementedError("its logits depend on the size of the pass")

    def _replay(self, store: BlockStore, inputs: Tensor, rows: int, *, is_trial: bool = False) -> Tensor:
        assert isinstance(store, _GraphStore)
        if not len(store.inputs):
            # The token that fills a pass may overshoot by a whole sequence.
            tables = _PASS_KEYS // BLOCK_SIZE + _PASS_ROWS[-1] + store.blocks
            size = PassLayout.size(_PASS_ROWS[-1], tables)
            store.inputs = torch.zeros(size, dtype=torch.int64, device=self._device)
        # Steering works through hooks, which a graph holds as they were.
        program = (self.weights.program, *self._model._forward_hooks)
        with torch.cuda.device_of(store.inputs):  # Triton launches on the current device.
            if store.graphs is None or store.captured != program:
                store.graphs, store.captured, store.sizes = Graphs(), program, set()
            # A capture runs its pass twice, which would move a state on twice. So it gets an empty one.
            is_new = self.is_recurrent and rows not in store.sizes
            for each in (pack([], [], [], rows), inputs) if is_new else (inputs,):
                store.inputs[: len(each)] = send(each, self._device)
                store.graphs.run(rows, partial(self._compute, store, rows), is_trial=is_trial)
            store.sizes.add(rows)
        return store.logits

    def _compute(self, store: _GraphStore, rows: int) -> None:
        layout = PassLayout.over(store.inputs, rows)
        wanted = layout.wanted[: self._most_wanted]
        attention, route = PagedPass(store, layout), KernelRoute(store, layout)
        logits = self._forward(attention, route, layout.tokens, layout.positions, wanted)
        if not len(store.logits):
            store.logits = logits.new_empty(self._most_wanted, logits.shape[1])
        store.logits[: len(logits)] = logits
