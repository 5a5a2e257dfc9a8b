"""The scan of a recurrent layer for training, as products of matrices over chunks of tokens.

It is in float32 and adds in a fixed order, unlike the optional GPU kernels. Its backward pass takes time in
proportion to the length, where that of transformers' own stand-in for them takes the square.
"""

import torch
from torch import Tensor

from ..recurrent import NORM_EPSILON, Terms

CHUNK_TOKENS = {"cpu": 32, "cuda": 64}
_FORGOTTEN = -40.0  # A smaller log of a decay would only lead to subnormal numbers, at which CPUs are slow.


def scan_in_chunks(terms: Terms, state: Tensor | None, *, is_delta: bool) -> tuple[Tensor, Tensor]:
    """The outputs, and each row's last state. The rows are one chunk at most, or whole chunks."""
    _, tokens, groups, key_size = terms.key.shape
    size = min(tokens, CHUNK_TOKENS[terms.key.device.type])

    def chunked(term: Tensor) -> Tensor:
        """As [chunk, row, group of heads, head, token, feature]."""
        term = term.reshape(len(term), -1, size, groups, term.shape[2] // groups, term[0, 0, 0].numel())
        return term.permute(1, 0, 3, 4, 2, 5).float().contiguous()

    query, key, value, log_decay, rate = map(chunked, terms)
    if is_delta:
        query, key = _unit(query) * key_size**-0.5, _unit(key)
    identity = torch.eye(size, device=key.device)
    # How much is left at each token: of the chunk's first state, and of what each token before it wrote.
    logs = log_decay.mT @ torch.ones_like(identity).triu()
    of_start = logs.mT.clamp(min=_FORGOTTEN).exp()
    of_token = (logs.mT - logs).tril().clamp(min=_FORGOTTEN).exp().tril()

    if is_delta:
        # What a token writes depends on what those before it wrote, which makes a triangular system.
        system = (key @ key.mT) * of_token * rate
        mix = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * rate.mT
        writes, erasers = list(mix @ value), list((mix * of_start.mT) @ key)
    else:
        writes, erasers = list(value * rate), []
    if state is None:
        state = value.new_zeros(*value.shape[1:4], key_size, value.shape[5])
    states = [state]
    to_end = (key * of_token[..., -1, :, None]).mT
    for index, (decay, keys) in enumerate(zip(of_start[..., -1:, :], to_end, strict=True)):
        if is_delta:
            writes[index] = writes[index] - erasers[index] @ states[-1]
        states.append(torch.addcmul(keys @ writes[index], states[-1], decay))

    inside = ((query @ key.mT) * of_token) @ torch.stack(writes)
    output = torch.addcmul(inside, query @ torch.stack(states[:-1]), of_start)
    return output.permute(1, 0, 4, 2, 3, 5).reshape(terms.value.shape), states[-1]


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
