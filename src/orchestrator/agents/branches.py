"""A rollout's calls as traces to train and branches to read. The order in which they came plays no part."""

from collections.abc import Sequence

from ...core.records import Branch, Message, Trace
from .history import Call, gist


def traces_of(calls: Sequence[Call]) -> tuple[Trace, ...]:
    """A call extends a trace that its prompt begins with, or starts one. So each token is trained once."""
    ending_in: dict[Call, Trace] = {}
    with_ids = (call for call in calls if call.sampled.prompt_ids)
    for call in sorted(with_ids, key=lambda call: (len(call.sampled.prompt_ids), call.name)):
        prompt, completion = call.sampled.prompt_ids, call.sampled.completion
        ends = [end for end, trace in ending_in.items() if prompt[: len(trace.token_ids)] == trace.token_ids]
        end = max(ends, key=lambda end: len(ending_in[end].token_ids), default=None)
        start = Trace((), (), ()) if end is None else ending_in.pop(end)
        added = len(prompt) - len(start.token_ids)
        ending_in[call] = Trace(
            prompt + completion.token_ids,
            start.trainable + (False,) * added + (True,) * len(completion.token_ids),
            start.logprobs + (0.0,) * added + completion.logprobs,
        )
    # Not by tokens: once a template has dropped old reasoning, a later turn has the shorter prompt.
    return tuple(ending_in[end] for end in sorted(ending_in, key=lambda end: len(end.messages)))


def branch_ends(calls: Sequence[Call]) -> list[Call]:
    """The calls that no other continues, that of the longest conversation first."""
    continued = {earlier for call in calls for earlier in call.context.calls}
    return sorted(
        (call for call in calls if call not in continued),
        key=lambda call: (-len(call.context.calls), -len(call.messages), call.name),
    )


def branches_of(calls: Sequence[Call]) -> tuple[Branch, ...]:
    branches: list[Branch] = []
    wholes: list[list[Call | str]] = []
    for end in branch_ends(calls):
        turns = _turns_of(end)
        whole = [turns.get(at) or gist(message) for at, message in enumerate(end.messages)]
        overlaps = [_overlap(whole, other) for other in wholes]
        shared = max(overlaps, default=0)
        own = tuple(shown_messages(end)[shared:])
        branches.append(Branch(own, overlaps.index(shared) if shared else None, shared))
        wholes.append(whole)
    return tuple(branches)


def shown_messages(end: Call) -> list[Message]:
    """The conversation that leads to `end`. A turn that was sampled in it has its number of `tokens`."""
    turns = _turns_of(end)
    return [_shown(message, turns.get(at)) for at, message in enumerate(end.messages)]


def _turns_of(end: Call) -> dict[int, Call]:
    return {len(call.context.messages): call for call in (*end.context.calls, end)}


def _overlap(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def _shown(message: Message, call: Call | None) -> Message:
    """Without ids, which an agent may draw at random."""
    if call is None:
        functions = [each["function"] for each in message.get("tool_calls", ())]
        fields = {"content": message["content"], "reasoning_content": message.get("reasoning_content")}
    else:
        functions = [each.as_json()["function"] for each in call.reply.calls]
        tokens = call.sampled.usage.completion_tokens
        fields = {"content": call.reply.content, "reasoning_content": call.reply.reasoning, "tokens": tokens}
    fields["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return {"role": message["role"], "content": ""} | {name: value for name, value in fields.items() if value}
