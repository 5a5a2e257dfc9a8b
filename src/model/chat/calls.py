"""The ways in which models write a tool call. A call is parsed, in linear time, and never evaluated."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from .template import Tools
from .turns import ToolCall

_Reader = Callable[[str, str, Tools], list[ToolCall]]


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: str
    """A pattern, as are `closing` and `wrapper`."""
    closing: str
    reader: _Reader
    """Given the opening, the body and the tools' schemas. Raises `ValueError`."""
    example: str
    """For a model whose call could not be read."""
    wrapper: str | None = None
    """What stands around a turn's calls, and says nothing."""
    end_token: str | None = None
    """What ends a turn with calls, if that differs from what ends an answer."""
    sign: str | None = None
    """What gives the format away in the prompt of a template that expects calls inside the content."""
    writer: Callable[[Sequence[ToolCall]], str] | None = None
    """For such a template."""

    def is_used_in(self, text: str) -> bool:
        """Whether `text` holds a call that this format's own reader takes."""
        found = re.search(f"({self.opening})(.*?)(?:{self.closing}|\\Z)", text, re.DOTALL)
        return bool(found and self.read(found[1], found[2], ()))

    def read(self, opening: str, body: str, tools: Tools) -> list[ToolCall]:
        """Empty if the body is not of this format."""
        try:
            calls = self.reader(opening, body, tools)
            # Half a surrogate pair could not be echoed back, and NaN is not JSON.
            parts = [[call.name, call.arguments] for call in calls]
            json.dumps(parts, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return []
        return calls


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("This is not a call.")
    return ToolCall(name, arguments)


def _match(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError("This is not a call.")
    return match


def _json_call(opening: str, body: str, tools: Tools) -> list[ToolCall]:
    call = json.loads(body)
    if not isinstance(call, dict):
        raise ValueError("This is not a call.")
    # Without an opening, a JSON answer that merely has a name is not a call.
    keys = ("arguments", "parameters", "args") if opening else ("arguments", "parameters")
    return [_call(call.get("name"), next((call[key] for key in keys if key in call), opening and {}))]


def _mistral_call(opening: str, body: str, tools: Tools) -> list[ToolCall]:
    if body.lstrip().startswith("["):
        return [call for each in json.loads(body) for call in _json_call(opening, json.dumps(each), tools)]
    name, _, arguments = body.partition("[ARGS]")
    return [_call(name.partition("[CALL_ID]")[0].strip(), arguments)]


def _harmony_call(opening: str, body: str, tools: Tools) -> list[ToolCall]:
    return [_call(_match(r".*?to=(?:functions\.)?([^\s<]+).*", opening)[1], body.strip() or {})]


_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_PARTS = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:\\.|[^"\\])*+"?|(?P<word>[^\s{}\[\],:"<]++)(?P<colon>\s*+:)?', re.DOTALL
)


def _gemma_call(opening: str, body: str, tools: Tools) -> list[ToolCall]:
    def as_json(part: re.Match[str]) -> str:
        if part["text"] is not None:
            return json.dumps(part["text"])
        return f"{json.dumps(part['word'])}:" if part["colon"] else _CONSTANTS.get(part[0], part[0])

    name, arguments = _match(r"\s*+call:([^\s{]++)(.*)", body).groups()
    return [_call(name, _GEMMA_PARTS.sub(as_json, arguments))]


_PYTHON_PARTS = re.compile(
    r"""(?P<quote>'''|\"\"\"|'|")(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)?"""
    r"|(?P<word>[\w.:-]++)(?:\s*+(?P<sign>[(=]))?|(?P<close>\))(?P<more>\s*+(?=\w))?|(?P<comma>,)\s*+(?=[)\]}])",
    re.DOTALL,
)


def _python_calls(opening: str, body: str, tools: Tools) -> list[ToolCall]:
    """`f(a=1)`, in a list or one to a line. Values are Python's or JSON's, and names need not be Python's."""

    def as_json(part: re.Match[str]) -> str:
        if part["quote"]:
            return '"' + re.sub(r'\\x[0-9a-fA-F]{2}|\\.|"', _json_escape, part["text"], flags=re.DOTALL) + '"'
        if part["sign"]:
            return f'["{part["word"]}",{{' if part["sign"] == "(" else f'"{part["word"]}":'
        if part["close"]:
            return "}]" + "," * (part["more"] is not None)
        return "" if part["comma"] else re.sub(r"True|False|None", lambda word: _CONSTANTS[word[0]], part[0])

    listed = body.strip() if body.lstrip().startswith("[") else f"[{body}]"
    calls = json.loads(_PYTHON_PARTS.sub(as_json, listed), strict=False)
    if not all(isinstance(call, list) and len(call) == 2 for call in calls):
        raise ValueError("These are not calls.")
    return [_call(*call) for call in calls]


def _json_escape(escape: re.Match[str]) -> str:
    text = escape[0]
    if len(text) == 4:
        return f"\\u00{text[2:]}"
    # As in Python, an unknown escape keeps its backslash.
    return "'" if text == "\\'" else text if len(text) == 2 and text[1] in '"\\/bfnrtu' else f"\\{text}"


def _tagged_call(head: str, argument: str, opening: str, body: str, tools: Tools) -> list[ToolCall]:
    """`head` captures the name, and `argument` a key and its value. Only the schema tells 7 from "7"."""
    whole = _match(rf"\s*+{head}(?P<arguments>(?>\s*+{argument})*+)\s*+(?:</function>\s*+)?", body)
    name = whole[1]
    functions = (tool.get("function", tool) for tool in tools)
    schema = _table(next((each for each in functions if _table(each).get("name") == name), {}), "parameters")
    arguments = {
        key: _typed(value, set(_types(_table(_table(schema, "properties"), key), _table(schema, "$defs"))))
        for key, value in re.findall(argument, whole["arguments"], re.DOTALL)
    }
    return [ToolCall(name, arguments)]


def _table(parent: Any, key: str | None = None) -> Mapping[str, Any]:
    """A schema may come from a client of the server, and have any shape."""
    value = parent if key is None else _table(parent).get(key)
    return value if isinstance(value, Mapping) else {}


def _types(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[str]:
    declared, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    yield from map(str, declared if isinstance(declared, list) else filter(None, [declared]))
    if isinstance(options := schema.get("enum"), list) and any(isinstance(each, str) for each in options):
        yield "string"
    if "$ref" in schema:
        yield from _types(_table(definitions, str(schema["$ref"]).rpartition("/")[2]), {})
    for choice in choices if isinstance(choices, list) else ():
        yield from _types(_table(choice), definitions)


def _typed(text: str, types: set[str]) -> Any:
    literal = _CONSTANTS.get(text.strip(), text.strip())
    if "string" not in types or ("null" in types and literal == "null"):
        with suppress(ValueError):
            return json.loads(literal, parse_constant=int)  # Which leaves NaN as text.
    return text


def _write_json(calls: Sequence[ToolCall]) -> str:
    bodies = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls
    )
    return "".join(f"<tool_call>{body}</tool_call>" for body in bodies)


def _write_python(frame: str, between: str, value: Callable[[Any], str], calls: Sequence[ToolCall]) -> str:
    def write(call: ToolCall) -> str:
        return f"{call.name}({', '.join(f'{key}={value(each)}' for key, each in call.arguments.items())})"

    return frame.format(between.join(map(write, calls)))


_JSON_EXAMPLE = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'
_HEADER_WORDS = r"(?:[^<]|<\|constrain\|>){0,200}"

TEXT = CallFormat("text", "<tool_call>", "</tool_call>", _json_call, _JSON_EXAMPLE, writer=_write_json)
"""What a model is asked to write if its own format is unknown. It is understood from every model."""

LLAMA = CallFormat(
    "llama", r"<\|python_tag\|>", r"<\|eom_id\|>", _json_call, '{"name": "...", "parameters": {...}}'
)
"""Mostly without its opening: a turn that is one JSON object, which is understood from every model too."""

CALL_FORMATS = (
    CallFormat(
        "hermes",
        "<tool_call>",
        "</tool_call>",
        _json_call,
        _JSON_EXAMPLE,
        sign="<tool_call>",
        writer=_write_json,
    ),
    CallFormat(
        "qwen-xml",
        "<tool_call>",
        "</tool_call>",
        partial(_tagged_call, "<function=([^<>\n]++)>", r"<parameter=([^<>\n]++)>\n?(.*?)\n?</parameter>"),
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
    ),
    CallFormat(
        "glm",
        "<tool_call>",
        "</tool_call>",
        partial(
            _tagged_call, r"([\w.:/-]++)", r"<arg_key>([^<]*+)</arg_key>\s*+<arg_value>(.*?)</arg_value>"
        ),
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        end_token="<|observation|>",
    ),
    CallFormat(
        "harmony",
        rf"(?: ?to=[^<]{{1,200}}<\|channel\|>|<\|channel\|>\w+ to=){_HEADER_WORDS}<\|message\|>",
        r"<\|call\|>|<\|end\|>",
        _harmony_call,
        "one JSON object, sent to functions.NAME",
        end_token="<|call|>",
    ),
    CallFormat(
        "gemma",
        r"<\|tool_call>",
        r"<tool_call\|>",
        _gemma_call,
        "call:NAME{KEY:VALUE}",
        end_token="<|tool_response>",
    ),
    CallFormat(
        "olmo",
        "<function_calls>",
        "</function_calls>",
        _python_calls,
        '<function_calls>NAME(KEY="VALUE")</function_calls>',
        sign="<functions>",
        writer=partial(
            _write_python,
            "<function_calls>{}</function_calls>",
            "\n",
            partial(json.dumps, ensure_ascii=False),
        ),
    ),
    CallFormat(
        "lfm",
        r"<\|tool_call_start\|>",
        r"<\|tool_call_end\|>",
        _python_calls,
        "[NAME(KEY='VALUE')]",
        sign="List of tools: ",
        writer=partial(_write_python, "<|tool_call_start|>[{}]<|tool_call_end|>", ", ", repr),
    ),
    CallFormat(
        "mistral", r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", _mistral_call, "a name and one JSON object"
    ),
    CallFormat(
        "invoke",
        r"<(?:\uff5cDSML\uff5c ?|atem:)invoke ",
        r"</(?:\uff5cDSML\uff5c ?|atem:)invoke>",
        partial(
            _tagged_call,
            r'name="([^"]++)">',
            r'<[^<>]{1,20}parameter name="([^"]++)"[^<>]*+>(.*?)</[^<>]{1,20}parameter>',
        ),
        "an invoke element with a parameter element for each argument",
        wrapper=r"</?(?:\uff5cDSML\uff5c ?|atem:)(?:function_|tool_)?calls>",
    ),
    CallFormat(
        "inkling",
        r"(?:^|(?<=\|>))[\w.-]{0,100}<\|content_invoke_tool_json\|>",
        r"<\|end_message\|>",
        _json_call,
        '{"name": "...", "args": {...}}',
    ),
    LLAMA,
)
