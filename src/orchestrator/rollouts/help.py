"""The tokens that a helped rollout's first turn begins with."""

from collections.abc import Sequence

from ...core.errors import UserError
from ...core.records import Message, RolloutRequest
from ...model.chat.format import ChatFormat
from ...model.chat.targets import rendered_target
from ...model.chat.template import Tools
from ...model.chat.turns import Turn

_THOUGHT, _ANSWER = "Some thought", "Some answer"


def help_ids(
    chat: ChatFormat,
    request: RolloutRequest,
    messages: Sequence[Message],
    tools: Tools,
    prompt: str,
    room: int,
) -> tuple[int, ...]:
    """A share of as much of the success as the turn could hold, so that some is always left to sample."""
    if request.help is None:
        return ()
    opening, text = chat.traits.frame[0], request.help.success
    if request.problem.raw_prompt:
        opening = ""
    elif not request.help.is_sampled:
        opening, text = _as_turn(chat, messages, tools, prompt, text)
    for stop in request.stop:
        text = text.partition(stop)[0]
    ids = chat.encode_after(prompt, opening + text)
    start = len(chat.encode_after(prompt, opening))
    end = next((at for at, token in enumerate(ids) if token in chat.end_token_ids), len(ids))
    given = int(request.help.share * (min(end, room, request.max_tokens or room) - start))
    return ids[: start + given] if given > 0 else ()


def _as_turn(
    chat: ChatFormat, messages: Sequence[Message], tools: Tools, prompt: str, solution: str
) -> tuple[str, str]:
    """What opens the turn, and the text that follows. A model that may think gets it as its thought."""
    parts = Turn.from_text(solution)
    for mark, text in ((_THOUGHT, parts.reasoning or parts.content), (_ANSWER, parts.content)):
        thought = {"reasoning_content": _THOUGHT} if mark == _THOUGHT else {}
        try:
            target = rendered_target(
                chat, messages, {"role": "assistant", "content": _ANSWER, **thought}, tools
            )
        except UserError:  # A template may take a prompt, and yet refuse an answer to it.
            continue
        opening, found, _ = chat.vocabulary.decode_continuation(target.token_ids).partition(mark)
        # To write a thought where thinking is off, the template has to change the prompt.
        if found and target.prompt == prompt:
            return opening, text
    return "", parts.content
