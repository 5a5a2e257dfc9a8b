"""A curriculum that rests a problem once it has been solved a few times in a row.

rl --model-name M --buffer.type examples/my_buffer.py:RestSolved --buffer.streak 3
"""

from collections import Counter

from pydantic import BaseModel, Field

from rl import Buffer, Group


class RestSolved(Buffer):
    class Options(BaseModel):  # each field is a --buffer.* flag
        streak: int = Field(2, ge=1)
        revisit: float = Field(0.1, ge=0, le=1)

    class State(BaseModel):  # saved in every checkpoint
        streaks: Counter[str] = Counter()

    def observe(self, group: Group) -> None:
        if min(group.rewards) >= 1:
            self.state.streaks[group.problem_id] += 1
        else:
            del self.state.streaks[group.problem_id]

    def chance(self, candidate) -> float:
        resting = self.state.streaks[candidate.id] >= self.options.streak
        return self.options.revisit if resting else 1.0
