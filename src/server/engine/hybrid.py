"""The fast runner for a model with recurrent layers, whose sequences go on only from a saved state.

A state is as large as the keys and values of thousands of tokens, so few are kept: the one that each sequence
has reached, one at each prompt's end, and one at each fork that a prompt has taken. From the nearest of
those, a sequence computes its tokens again, to the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from .batched import BatchedRunner, Schedule
from .forward.prefixes import Node
from .forward.states import StateSlots, Strand
from .runner import Context

_SHORT_REPLAY = 16
"""A fork this near to a state gets none of its own."""


@dataclass
class _Demand:
    """What the open sequences want of the saved states, as a pass is planned."""

    ranks: dict[Node, int] = field(default_factory=dict)
    """The place in line of the first that goes on from a node."""
    next_tokens: dict[Node, set[int]] = field(default_factory=dict)


class HybridRunner(BatchedRunner):
    def forget(self, context: Context) -> None:
        super().forget(context)
        self._reached.pop(context, None)

    def _clear(self) -> None:
        super()._clear()
        self._states = StateSlots(self._store.slots)
        self._reached: dict[Context, Node] = {}
        """Where each sequence last had a state, which saves a search from the root."""
        self._left: list[Node] = []
        """The states that the last pass started from, which may have served their purpose."""

    def _plan(self, contexts: Sequence[Context]) -> Schedule:
        self._demand = demand = _Demand()
        for rank, context in enumerate(contexts):
            for node in (self._tips.get(context), self._reached.get(context)):
                if node is not None and node in self._states and not _is_last(node, context):
                    demand.ranks.setdefault(node, rank)
                    demand.next_tokens.setdefault(node, set()).add(context.tokens[node.position + 1])
                    break
        self._states.end_pass()
        for node in self._left:
            if node not in demand.ranks:
                self._states.drop_unless_kept(node)
        self._left = []
        plan, later = Schedule(self._model), list(reversed(contexts))
        while later and not plan.full:
            context = later.pop()
            if not self._advance(context, len(contexts) - len(later) - 1, plan, later):
                break
        return plan

    def _advance(self, context: Context, rank: int, plan: Schedule, later: list[Context]) -> bool:
        """Plan what the context can do in this pass. False if the pass or the cache filled up first."""
        start, *known = self._path(context, plan)
        self._reached[context], first = start, len(plan.nodes)
        if start in plan.rows and (start is not plan.nodes[-1] or _is_last(start, context)):
            # An earlier sequence computes these tokens. From where they part, this one goes on next time.
            self._save(start, plan)
        elif self._add_strand(context, rank, known, plan, later):
            self._save_for_others(context, len(known), plan.nodes[first:], plan)
            self._reached[context] = plan.nodes[-1]
        else:
            return False
        if is_whole := _is_last(self._reached[context], context):
            plan.waiting.setdefault(self._reached[context], []).append(context)
        return is_whole or len(plan.nodes) == first

    def _path(self, context: Context, plan: Schedule) -> list[Node]:
        """The nodes up to the context's tip, from the last one that it can start from or wait for."""
        tip, tokens, root = self._follow(context), context.tokens, self._tree.root
        path: list[Node] = []
        for node in (tip, self._reached.get(context, root), root):
            while True:
                if node in plan.rows or (node in self._states and not _is_last(node, context)):
                    path = [node]
                elif path:
                    path.append(node)
                if node is tip:
                    break
                node = node.children[tokens[node.position + 1]]
            if path:
                break
        return path

    def _add_strand(
        self, context: Context, rank: int, known: list[Node], plan: Schedule, later: list[Context]
    ) -> bool:
        """Or lengthen the last one, if the context goes on from its end. False if no token has room."""
        states, demand, start = self._states, self._demand, self._reached[context]
        if start.position == _prompt_end(context) and start not in plan.rows:
            states.keep(start)
        others = demand.next_tokens.get(start, set()) - {context.tokens[start.position + 1]}
        is_in_place = start in plan.rows or (not others and states.may_overwrite(start))
        first, source = len(plan.nodes), states.read(start)
        if not (is_in_place or states.has_room(demand.ranks, rank)):
            return False
        for node in takewhile(lambda _: not plan.full, known):
            plan.add(node)
        if len(plan.nodes) == first + len(known):
            self._extend(context, plan, later)
        if len(plan.nodes) == first:
            return False
        if start not in plan.rows:
            plan.strands.append(Strand(first, 0, source))
        strand = plan.strands[-1]
        target = states.take(start) if is_in_place else states.take_any(demand.ranks)
        strand.saves.pop(strand.length - 1, None)
        strand.length = len(plan.nodes) - strand.start
        strand.saves[strand.length - 1] = target
        states.put(plan.nodes[-1], target)
        self._left.append(start)
        return True

    def _save_for_others(self, context: Context, replayed: int, added: list[Node], plan: Schedule) -> None:
        """At the prompt's end, and where the context leaves the tokens that the tree had."""
        if 0 <= (place := _prompt_end(context) - added[0].position) < len(added):
            self._save(added[place], plan)
        if _SHORT_REPLAY < replayed < len(added):
            self._save(added[replayed - 1], plan)

    def _save(self, node: Node, plan: Schedule) -> None:
        """Keep the state after a token of the pass, if there is room that no open sequence needs."""
        if node not in self._states and self._states.has_room(self._demand.ranks):
            row, slot = plan.rows[node], self._states.take_any(self._demand.ranks)
            strand = next(strand for strand in reversed(plan.strands) if strand.start <= row)
            strand.saves[row - strand.start] = slot
            self._states.put(node, slot)
            self._states.keep(node)


def _is_last(node: Node, context: Context) -> bool:
    return node.position + 1 == len(context.tokens)


def _prompt_end(context: Context) -> int:
    # Four tokens early. A late member of the group needs the logits after the last one, and the next
    # turn's history may lack those that open a thought.
    return context.prompt_length - 5
