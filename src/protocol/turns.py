"""The chat format that a request asks for, and a turn as the reply to that request."""

import json
from functools import lru_cache
from typing import Literal

from ..core.seeds import derive_seed
from ..model.chat.format import ChatFormat
from ..model.chat.turns import Turn
from .replies import Delta, FunctionCall
from .requests import ChatRequest


def format_for(request: ChatRequest, chat: ChatFormat) -> ChatFormat:
    kwargs = request.chat_template_kwargs
    # Frameworks send an effort to every model, so it is no mistake where the template has no use for it.
    if request.reasoning_effort and "reasoning_effort" in chat.template.source:
        kwargs = {"reasoning_effort": request.reasoning_effort} | kwargs
    return _with_kwargs(chat, json.dumps(kwargs, sort_keys=True)) if kwargs else chat


@lru_cache(maxsize=16)
def _with_kwargs(chat: ChatFormat, kwargs: str) -> ChatFormat:
    """Kept, since a new format probes its template."""
    return chat.with_kwargs(json.loads(kwargs))


def whole_turn(
    request: ChatRequest, turn: Turn, seed: int, finish_reason: Literal["stop", "length"], index: int
) -> Delta:
    """`seed` decides the ids of its calls. A call that cannot be read stays in the content, as written."""
    if not request.is_parsed:
        return Delta(turn.text, finish_reason=finish_reason, index=index)
    readable = [call for call in turn.tool_calls if call.error is None]
    calls = tuple(
        # Nine letters and digits, which is all that Mistral's templates take.
        FunctionCall(
            f"{derive_seed(seed, number):016x}"[-9:],
            call.name,
            json.dumps(call.arguments, ensure_ascii=False),
        )
        for number, call in enumerate(readable if request.parallel_tool_calls else readable[:1])
    )
    texts = [turn.content, *(call.text for call in turn.tool_calls if call.error is not None)]
    return Delta("\n".join(filter(None, texts)), turn.reasoning or "", calls, finish_reason, index)
