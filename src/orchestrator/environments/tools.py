"""Plain Python functions as tools."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from ...core.concurrency import call_user_code
from ...core.errors import UserError
from ...core.plugins import type_hint
from ...core.records import Message
from ...model.chat.turns import ToolCall
from .base import Episode

_EPISODE = "episode"
"""A parameter of this name is given the episode, and is hidden from the model."""


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", "")
        if not callable(function) or not self.name.isidentifier():
            raise UserError(f"A tool must be a function with a name, and {function!r} is not.")
        try:
            parameters = inspect.signature(function).parameters
            self._wants_episode = _EPISODE in parameters
            self._names = [name for name in parameters if name != _EPISODE]
            # Fields go by alias, since pydantic reserves names such as `json` and `copy`.
            fields: dict[str, Any] = {
                f"field_{index}": self._field(parameters[name]) for index, name in enumerate(self._names)
            }
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"The tool {self.name} cannot be described in JSON: {reason}") from error
        schema = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        described = {"name": self.name, "description": inspect.getdoc(function) or "", "parameters": schema}
        self.schema = {"type": "function", "function": described}

    def _field(self, parameter: inspect.Parameter) -> tuple[Any, Any]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {parameter} cannot be given by name.")
        default = ... if parameter.default is parameter.empty else parameter.default
        return type_hint(self._function, parameter), Field(default, alias=parameter.name)

    async def call(self, call: ToolCall, episode: Episode) -> str:
        """The result, or the model's mistake in words. Any exception but ValueError is the tool's own."""
        try:
            checked = self._arguments.model_validate(call.arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return f"Error: {'; '.join(faults)}."
        keywords = {name: getattr(checked, f"field_{index}") for index, name in enumerate(self._names)}
        if self._wants_episode:
            keywords[_EPISODE] = episode
        try:
            result = await call_user_code(self._function, **keywords)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except ValueError as error:
            return f"Error: {error}"


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        if not isinstance(functions, Sequence):
            raise UserError(f"An environment's tools must be a list of functions, not {functions!r}.")
        self._tools: dict[str, Tool] = {}
        for tool in map(Tool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"Two tools are named {tool.name}.")
        self.schemas = [tool.schema for tool in self._tools.values()]

    async def answer(self, calls: Sequence[ToolCall], episode: Episode) -> list[Message]:
        """One message for each call. They run in the order written, since tools may share state."""
        return [
            {"role": "tool", "name": call.name, "content": await self._result(call, episode)}
            for call in calls
        ]

    async def _result(self, call: ToolCall, episode: Episode) -> str:
        if call.error is not None:
            return f"Error: {call.error}"
        if call.name not in self._tools:
            return f"Error: there is no such tool. There are: {', '.join(self._tools)}."
        return await self._tools[call.name].call(call, episode)
