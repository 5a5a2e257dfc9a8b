"""What a model would have to sample to say a given message: the target of supervised training."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .calls import TEXT
from .format import ChatFormat
from .history import reasoning_of
from .reader import TurnReader
from .template import Messages, Tools
from .thoughts import ThoughtFormat

_SHORTEST_HEADER = 8


class Unwritable(Exception):
    """The template has no way to write the message as one turn."""


@dataclass(frozen=True, slots=True)
class Target:
    prompt: str
    token_ids: tuple[int, ...]
    overlap: int = 0
    """How many of the prompt's last tokens the first of these replaces, as `▁yes` does a final space."""
    loses_reasoning: bool = False


def sampled_target(chat: ChatFormat, prompt: str, text: str, *, ends: bool, tools: Tools = ()) -> Target:
    """For text that is already as the model writes it."""
    thoughts = chat.traits.thoughts
    if thoughts.opened_by(prompt):
        text = re.sub(rf"\A\s*(?:{thoughts.opening})\s*", "", text)
    ids = chat.encode_after(prompt, text)
    has_calls = bool(ends and tools and chat.read(prompt, ids, tools).tool_calls)
    return Target(prompt, ids + (_end(chat, has_calls) if ends else ()))


def is_as_sampled(chat: ChatFormat, content: str) -> bool:
    """Whether it has headers, which a template writes by itself and does not accept in a content."""
    headers = chat.traits.thoughts.headers
    return bool(headers and re.search(headers, content))


def rendered_target(chat: ChatFormat, history: Messages, message: Mapping[str, Any], tools: Tools) -> Target:
    """The message as the template writes it at the end of a conversation, up to its end token."""
    thoughts, calls = chat.traits.thoughts, message.get("tool_calls") or ()
    prompt = chat.render(history, tools)
    header, opened = thoughts.split_prompt(prompt)[0], thoughts.opened_by(prompt)
    whole = chat.render([*history, message], tools, add_generation_prompt=False)
    if len(calls) > 1 and chat.traits.takes_calls and not chat.traits.takes_parallel_calls:
        raise Unwritable("with several calls in one turn, which the chat template cannot write")
    body, end = _without_closing(chat, _after_header(header, whole))
    if calls and not body:
        raise Unwritable("with calls that the chat template does not write where the model would")
    # A template shortens a turn for the history's sake. The model still has to say all of it.
    if not calls and re.split(thoughts.closing, message["content"])[-1].strip() not in body:
        body = message["content"]
    is_lost = False
    if not _reasoning_in(thoughts, body):
        thought = _thought(thoughts, message, opened)
        body = thought + _without_thought(thoughts, body) if thought else body
        is_lost = not thought and bool(reasoning_of(message))
    target = _target(chat, *_after_prompt(thoughts, prompt, body), end or _end(chat, bool(calls)))
    return replace(target, loses_reasoning=is_lost)


def followed_target(
    chat: ChatFormat,
    history: Messages,
    message: Mapping[str, Any],
    following: Mapping[str, Any],
    tools: Tools,
) -> Target | None:
    """The message as the template writes it inside a conversation, if a model could sample it so.

    Some templates give only a last answer an empty thought, or an end token of its own.
    """
    if reasoning_of(message) or (
        len(message.get("tool_calls") or ()) > 1 and not chat.traits.takes_parallel_calls
    ):
        return None
    prompt = chat.render(history, tools)
    whole = chat.render([*history, message, following], tools, add_generation_prompt=False)
    end = chat.end_pattern.search(whole, len(prompt))
    if not (end and whole.startswith(prompt)) or chat.traits.thoughts.opened_by(prompt):
        return None
    text = whole[len(prompt) : end.start()]
    return _target(chat, prompt, text, _end_ids(chat, end[0])) if message["content"].strip() in text else None


def _target(chat: ChatFormat, prompt: str, text: str, end: tuple[int, ...]) -> Target:
    lead, joined = chat.encode(prompt[-64:]), chat.encode(prompt[-64:] + text)
    shared = next(size for size in range(len(lead), -1, -1) if joined[:size] == lead[:size])
    return Target(prompt, joined[shared:] + end, len(lead) - shared)


def _end_ids(chat: ChatFormat, text: str) -> tuple[int, ...]:
    return tuple(token for token in chat.encode(text) if token in chat.end_token_ids)


def _after_header(header: str, whole: str) -> str:
    """Some templates drop earlier reasoning once an answer follows, so only the header's end may be left."""
    if whole.startswith(header):
        return whole[len(header) :]
    size = bisect_left(range(1, len(header) + 1), True, key=lambda size: header[-size:] not in whole)
    return whole.rpartition(header[-size:])[2] if size >= _SHORTEST_HEADER else ""


def _without_closing(chat: ChatFormat, written: str) -> tuple[str, tuple[int, ...]]:
    """Of the end tokens that close it, the model samples only the first."""
    ends = chat.end_pattern.pattern
    if closing := re.search(rf"({ends})(?:\s*(?:{ends}))*\s*\Z", written):
        return written[: closing.start()], _end_ids(chat, closing[1])
    return written.removesuffix(chat.traits.closing), ()


def _end(chat: ChatFormat, has_calls: bool) -> tuple[int, ...]:
    traits = chat.traits
    return (*(traits.call_ends if has_calls else ()), *traits.answer_ends, *sorted(chat.end_token_ids))[:1]


def _reasoning_in(thoughts: ThoughtFormat, text: str) -> str | None:
    has_tag = re.search(f"{thoughts.opening}|{thoughts.closing}", text)
    return TurnReader(thoughts, TEXT).read("", text).reasoning if has_tag else None


def _thought(thoughts: ThoughtFormat, message: Mapping[str, Any], opened: str) -> str:
    """A thought that the template has left out: one inside the content, or one that the prompt asks for."""
    inside = re.match(rf".*(?:{thoughts.closing})\s*", message["content"], re.DOTALL)
    if inside and _reasoning_in(thoughts, inside[0]):
        return inside[0]
    if opened and thoughts.tags and (reasoning := reasoning_of(message)):
        space = "\n" * opened.endswith("\n")
        return f"{opened}{reasoning.strip()}{space}{thoughts.tags[1]}{space * 2}"
    return ""


def _without_thought(thoughts: ThoughtFormat, body: str) -> str:
    return re.sub(rf"\A\s*(?:(?:{thoughts.opening})\s*)?(?:{thoughts.closing})\s*|\A\n+", "", body)


def _after_prompt(thoughts: ThoughtFormat, prompt: str, body: str) -> tuple[str, str]:
    """`body` follows the assistant's header, where the prompt may have begun a thought, or an empty one."""
    header, tail = thoughts.split_prompt(prompt)
    if body.startswith(tail):
        return prompt, body[len(tail) :]
    if not thoughts.opened_by(prompt):
        return (header, body) if _reasoning_in(thoughts, body) else (prompt, _without_thought(thoughts, body))
    if thoughts.tags and not re.search(thoughts.closing, body):
        body = thoughts.tags[1] + "\n\n" * tail.endswith("\n") + body  # The answer must not be a thought.
    return prompt, re.sub(rf"\A\s*(?:{thoughts.opening})\s*", "", body)
