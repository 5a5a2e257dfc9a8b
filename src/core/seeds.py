"""Seeds that depend on what they are for, never on when they are asked for."""

import hashlib
import json


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed, the same for the same parts in every process and release."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
