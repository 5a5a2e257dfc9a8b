"""The objects that a reward function written for TRL expects among its arguments."""

from dataclasses import dataclass
from typing import Any, Self

from ...core.records import Message


@dataclass(frozen=True)
class TrainerState:
    global_step: int

    def __getattr__(self, name: str) -> Any:
        # max_steps can change at a resume, and a reward that followed it would change the run's past.
        raise AttributeError(
            f"trainer_state has only global_step. Write the value of {name} into the function."
        )


class Text(str):
    """Text that also reads as a chat of one message, as in `completion[0]["content"]`.

    A text prompt is a chat to the model, so functions written for either of TRL's two forms are given it.
    """

    message: Message

    @classmethod
    def of(cls, role: str, content: str) -> Self:
        text = cls(content)
        text.message = {"role": role, "content": content}
        return text

    def __getitem__(self, key: Any) -> str:
        if key not in (0, -1):
            return super().__getitem__(key)
        character = _Character(self[:1] if key == 0 else self[-1:])
        character.message = self.message
        return character


class _Character(str):
    """The first or last character of a `Text`, and also its message."""

    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
