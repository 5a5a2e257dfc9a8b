"""The fast runner: one pass serves many sequences, and a token that they share is computed once."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model.loading import quiet_transformers
from ...model.recurrent import Route, following, reroute
from .forward.attention import IMPLEMENTATION, Attention, BlockStore, Pass, current_pass
from .forward.decoder import fuse_decoder_layers
from .forward.experts import swap_experts
from .forward.layers import Linear, make_invariant
from .forward.prefixes import Fork, Node, PrefixTree
from .forward.recurrent import InvariantCalls, StatePass
from .forward.states import Strand
from .runner import Context, Prediction
from .updates import LiveWeights, Update

# These bound the memory of one pass. They cannot change a result.
_PASS_TOKENS = 512
_PASS_KEYS = 1 << 19
_KEPT_LOGITS_BYTES = 32 << 20


class BlockModel:
    """A stock model, changed in place to attend over a `BlockStore` and to be blind to its batch."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._device = model.device
        self.is_recurrent = bool(reroute(model))
        with quiet_transformers():
            model.set_attn_implementation(IMPLEMENTATION)
        self.weights = LiveWeights(model, self._swap_layers(model))
        self._model = model

    def _swap_layers(self, model: PreTrainedModel) -> dict[str, Linear]:
        is_rounded = model.dtype == torch.bfloat16
        linears = swap_experts(model) | make_invariant(model)
        if is_rounded:
            fuse_decoder_layers(model)
        return linears

    def new_store(self, blocks: int, slots: int = 0) -> BlockStore:
        return BlockStore(blocks, slots)

    def is_full(self, tokens: int, keys: int) -> bool:
        """Whether a pass with this many tokens, which attend to this many keys in all, takes no more."""
        return tokens >= _PASS_TOKENS or keys >= _PASS_KEYS

    def check(self, nodes: Sequence[Node]) -> None:
        """Raise if this way of running the model fails a test of its own, on some tokens of block 0."""

    def run(
        self,
        store: BlockStore,
        nodes: Sequence[Node],
        forks: Sequence[Fork],
        wanted: Sequence[int],
        strands: Sequence[Strand] = (),
    ) -> Tensor:
        """Store the keys and values of `nodes`, and return the logits after those at the `wanted` rows.

        For recurrent layers, `strands` cover the rows in order.
        """
        tokens = torch.tensor([node.token for node in nodes], device=self._device)
        positions = torch.tensor([node.position for node in nodes], device=self._device)
        rows = torch.tensor(wanted or [0], device=self._device)
        attention, route = Pass(store, nodes, forks, self._device), StatePass(store, strands, self._device)
        return self._forward(attention, route, tokens, positions, rows)[: len(wanted)]

    def _forward(
        self, attention: Attention, route: Route | None, tokens: Tensor, positions: Tensor, wanted: Tensor
    ) -> Tensor:
        reset = current_pass.set(attention)
        try:
            with following(route), InvariantCalls() if self.is_recurrent else nullcontext():
                logits: Tensor = self._model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    # Without a mask, transformers would take the row for several packed sequences.
                    attention_mask=torch.ones_like(tokens[None]),
                    use_cache=False,
                    logits_to_keep=wanted,
                ).logits
        finally:
            current_pass.reset(reset)
        return logits[0]


class Schedule:
    """The tokens of the next pass, and who waits for the logits after which."""

    def __init__(self, model: BlockModel) -> None:
        self._model = model
        self.rows: dict[Node, int] = {}
        self.nodes: list[Node] = []
        self.strands: list[Strand] = []
        self.waiting: dict[Node, list[Context]] = {}
        self._keys = 0

    @property
    def full(self) -> bool:
        return self._model.is_full(len(self.rows), self._keys)

    def add(self, node: Node) -> None:
        if node not in self.rows:
            self.rows[node] = len(self.rows)
            self.nodes.append(node)
            self._keys += node.position + 1


class BatchedRunner:
    interleaves = True

    def __init__(self, model: BlockModel, blocks: int, slots: int = 0) -> None:
        self._model = model
        self._store = model.new_store(blocks, slots)
        self._clear()
        self.tokens_computed = 0

    def recall(self, contexts: Sequence[Context]) -> list[Prediction]:
        known: dict[Node, list[Context]] = {}
        for context in contexts:
            tip = self._follow(context)
            if tip.position + 1 == len(context.tokens) and tip in self._logits:
                known.setdefault(tip, []).append(context)
        return [Prediction(self._logits[tip], waiting) for tip, waiting in known.items()]

    def predict(self, contexts: Sequence[Context]) -> list[Prediction]:
        plan = self._plan(contexts)
        if not plan.rows:
            # The blocks that the first sequence forked from leave it no room. Alone, it fits.
            self._clear()
            plan = self._plan(contexts)
        wanted = [plan.rows[node] for node in plan.waiting]
        logits = self._model.run(self._store, plan.nodes, self._tree.take_forks(), wanted, plan.strands)
        self.tokens_computed += len(plan.rows)
        for node, row in zip(plan.waiting, logits, strict=True):
            self._logits[node] = row
            if len(self._logits) * row.nbytes > _KEPT_LOGITS_BYTES:
                self._logits.popitem(last=False)
        return [Prediction(row, waiting) for row, waiting in zip(logits, plan.waiting.values(), strict=True)]

    def forget(self, context: Context) -> None:
        if (tip := self._tips.pop(context, None)) is not None:
            self._tree.release(tip)

    def load(self, update: Update) -> None:
        self._clear()
        self._model.weights.load(update)

    def release(self) -> None:
        self._store = self._model.new_store(self._store.blocks, self._store.slots)
        self._clear()
        self._model.weights.release()

    def _clear(self) -> None:
        self._tree = PrefixTree(self._store.blocks)
        self._tips: dict[Context, Node] = {}
        # Recent logits let a request that arrives late catch up with its group at no cost.
        self._logits: OrderedDict[Node, Tensor] = OrderedDict()

    def _plan(self, contexts: Sequence[Context]) -> Schedule:
        plan = Schedule(self._model)
        later = list(reversed(contexts))
        while later and not plan.full:
            context = later.pop()
            if not self._extend(context, plan, later):
                break
            plan.add(self._tips[context])
            plan.waiting.setdefault(self._tips[context], []).append(context)
        return plan

    def _extend(self, context: Context, plan: Schedule, later: list[Context]) -> bool:
        """Plan the tokens that the cache lacks. False if the pass or the cache filled up first."""
        tip = self._follow(context)
        while tip.position + 1 < len(context.tokens):
            if plan.full:
                return False
            if (child := self._tree.grow(tip, context.tokens[tip.position + 1])) is not None:
                tip = self._tips[context] = child
                plan.add(child)
            elif (latest := next((other for other in later if other in self._tips), None)) is not None:
                self.forget(latest)  # It loses only time: its tokens are computed again, to the same bits.
            else:
                return False
        return True

    def _follow(self, context: Context) -> Node:
        """Move the context's tip, and its hold, as far along its tokens as the tree goes."""
        tokens, tip = context.tokens, self._tips.get(context, self._tree.root)
        while tip.position + 1 < len(tokens) and tokens[tip.position + 1] in tip.children:
            tip = tip.children[tokens[tip.position + 1]]
        self._tree.hold(tip)
        if context in self._tips:
            self._tree.release(self._tips[context])
        self._tips[context] = tip
        return tip
