"""A frozen model beside the policy, which scores the token ids that the policy sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..model.tree import Tokens
from .batching.passes import Passes, score_batch
from .batching.segments import Segment

_LOWEST_LOGPROB = -50.0
"""For a token that the teacher rules out, or lacks. Minus infinity would cost the whole step."""


def readable(token_ids: Tokens, vocabulary: int) -> Tokens:
    """A student whose embedding is padded further than the teacher's can sample an id that has no token."""
    return tuple(token if token < vocabulary else 0 for token in token_ids)


def bounded(logprob: float, token: int, vocabulary: int) -> float:
    return max(logprob, _LOWEST_LOGPROB) if token < vocabulary else _LOWEST_LOGPROB


@dataclass(frozen=True)
class LocalTeacher:
    passes: Passes
    """Its own, since it may be of an architecture that takes other trees than the policy's, or none."""

    def score(self, segments: Sequence[Segment]) -> list[Segment]:
        """Before the policy's passes, so that the two models' activations are never in memory together."""
        scorer = self.passes.policy
        vocabulary = len(scorer.model.get_input_embeddings().get_parameter("weight"))
        known = [replace(each, token_ids=readable(each.token_ids, vocabulary)) for each in segments]
        scores = self.passes.collect(known, lambda batch: score_batch(scorer, batch).logprobs)
        scorer.head.drop_workspace()
        return [
            each.with_columns(
                teacher_logprobs=[
                    bounded(logprob, each.token_ids[at], vocabulary)
                    for logprob, at in zip(own.tolist(), each.positions, strict=True)
                ]
            )
            for each, own in zip(segments, scores, strict=True)
        ]
