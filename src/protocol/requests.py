"""The bodies of text and chat completions."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from ..core.errors import suggest
from ..core.records import Message
from .errors import ApiError

Json = dict[str, Any]

_T = TypeVar("_T")
# Otherwise a long list of the wrong kind would make an error for each item.
List = Annotated[list[_T], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    neutral: ClassVar[Json] = {}
    """Clients send these as a matter of course. They are accepted only at the value that changes nothing."""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            content = json.loads(raw)
            json.dumps(content, ensure_ascii=False).encode()  # Half a surrogate pair could not be sent back.
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object.")
        return cls.read(content)

    @classmethod
    def read(cls, content: Json) -> Self:
        try:
            body = cls.model_validate({key: value for key, value in content.items() if value is not None})
        except ValidationError as error:
            problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
            param, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing" and len(problem["loc"]) > 1:
                reason = f"{problem['loc'][-1]} is missing"
            raise ApiError(400, f"Invalid {param}: {reason[:300]}.", param=param) from error
        for name, value in (body.model_extra or {}).items():
            if name not in cls.neutral:
                name = name[:100]
                raise ApiError(400, f"Unknown parameter {name}.{suggest(name, cls.model_fields)}", param=name)
            if value != cls.neutral[name]:
                only = "not supported" if cls.neutral[name] is None else "supported only as "
                shown = "" if cls.neutral[name] is None else json.dumps(cls.neutral[name])
                raise ApiError(400, f"{name} is {only}{shown}.", param=name)
        return body


class Labelled(Body):
    """What OpenAI's service uses for its bills and caches. No reply depends on it."""

    model: str | None = None
    user: str | None = None
    metadata: Json | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class _StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool = False


class SamplingRequest(Labelled):
    """What the two kinds of completion have in common."""

    neutral: ClassVar[Json] = {
        "best_of": 1,
        "echo": False,
        "frequency_penalty": 0,
        "include_stop_str_in_output": False,
        "logit_bias": {},
        "min_p": 0,
        "min_tokens": 0,
        "modalities": ["text"],
        "presence_penalty": 0,
        "prompt_logprobs": None,
        "repetition_penalty": 1,
        "response_format": {"type": "text"},
        "service_tier": "auto",
        "store": False,
        "suffix": "",
    }

    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    n: int = Field(1, ge=1, le=1024)
    seed: int | None = None
    stop: _Stop | List[_Stop] = Field([], max_length=1024)
    stop_token_ids: List[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    weight_version: str | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def alternatives(self) -> int | None:
        """How many other tokens to report with each logprob, or None for no logprobs."""
        raise NotImplementedError

    def prompt_alternatives(self) -> int | None:
        """The same for the prompt's own tokens."""
        return None

    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionRequest(SamplingRequest):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)
    prompt_logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("prompt_logprobs")
    @classmethod
    def _not_in_a_stream(cls, count: int | None, info: ValidationInfo) -> int | None:
        if info.data.get("stream"):
            raise ValueError("a stream cannot have them")
        return count

    def prompts(self) -> list[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        return list(prompts)

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | Json | None = None


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: List[_TextPart] | str | None = None
    tool_calls: List[_Call] | None = None
    reasoning_content: str | None = None

    def plain(self) -> Message:
        parts = self.content
        content = "\n".join(part.text for part in parts) if isinstance(parts, list) else parts
        message = {**self.model_dump(exclude_none=True), "content": content or ""}
        if not self.tool_calls:
            message.pop("tool_calls", None)
        if isinstance(message.get("reasoning"), str):  # As vLLM names it.
            message.setdefault("reasoning_content", message.pop("reasoning"))
        # Most templates leave out a message of this role without a word.
        return message | {"role": "system"} if self.role == "developer" else message


class ChatRequest(SamplingRequest):
    messages: List[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: Literal["none", "auto"] = "auto"
    tools: List[Json] = []
    parallel_tool_calls: bool = True
    separate_reasoning: bool = False
    reasoning_effort: str | None = None
    verbosity: str | None = None
    chat_template_kwargs: Json = {}

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[Json], info: ValidationInfo) -> list[Json]:
        for tool in tools if info.data.get("tool_choice") == "auto" else ():
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError('each must be {"type": "function", "function": {"name": ...}}')
        return tools

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _not_forced(cls, choice: Any) -> Any:
        if choice not in ("none", "auto"):
            raise ValueError('a call cannot be forced, so it must be "auto" or "none"')
        return choice

    @field_validator("separate_reasoning")
    @classmethod
    def _apart_beside_calls(cls, separate: bool, info: ValidationInfo) -> bool:
        if not separate and info.data.get("tools") and info.data.get("tool_choice") == "auto":
            raise ValueError("a reply that may hold tool calls always has its reasoning apart")
        return separate

    @property
    def callable_tools(self) -> list[Json]:
        """With tool_choice "none", the model is only shown them."""
        return self.tools if self.tool_choice == "auto" else []

    @property
    def is_parsed(self) -> bool:
        """Whether the reply is taken apart into reasoning, content and calls."""
        return self.separate_reasoning or bool(self.callable_tools)

    def conversation(self) -> list[Message]:
        """The messages as plain data, each with its content as one text."""
        return [message.plain() for message in self.messages]

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
