"""ILQL's classic check: learn the shortest paths of a graph from nothing but random walks on it.

python examples/random_walks.py random_walks    # writes a small untrained model, and the walks
rl --trainer @configs/ilql/train.toml --orchestrator @configs/ilql/orch.toml
"""

import json
import random
import sys
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from rl import Environment, Episode

# Drawn once, each edge with probability 0.1. A node is a letter.
# fmt: off
EDGES = {
    "b": "im", "c": "hqs", "d": "f", "e": "io", "f": "t", "g": "b", "h": "jlnou", "i": "fm", "j": "t",
    "k": "abh", "l": "kn", "m": "bep", "n": "bcoq", "o": "a", "p": "m", "q": "dku", "r": "m", "s": "mnu",
    "t": "alnr", "u": "dip",
}
# fmt: on
GOAL, MAX_NODES, WALKS = "a", 10, 1000


def shortest(start: str) -> int:
    """The nodes of the shortest path, both ends included."""
    reached, nodes = {start}, 1
    while GOAL not in reached:
        reached, nodes = {after for node in reached for after in EDGES[node]}, nodes + 1
    return nodes


def optimality(path: str) -> float:
    """1 for a shortest path, falling to 0 at ten nodes. 0 too if it leaves the edges or misses the goal."""
    path = path[: path.find(GOAL) + 1]
    if not path or any(after not in EDGES[node] for node, after in pairwise(path)):
        return 0.0
    return max(MAX_NODES - len(path), 0) / (MAX_NODES - shortest(path[0]))


class RandomWalks(Environment):
    def dataset(self):
        return [{"id": start, "prompt": start} for start in EDGES]

    def eval_dataset(self):
        """The same starts: what the model never sees is which way is shortest."""
        return self.dataset()

    def score(self, episode: Episode) -> float:
        return optimality(episode.problem.prompt + episode.completion)


def load_environment() -> Environment:
    return RandomWalks()


def write_walks(path: Path) -> float:
    """Returns their mean optimality."""
    rng, rows = random.Random(0), []
    for _ in range(WALKS):
        walk = rng.choice(list(EDGES))
        while walk[-1] != GOAL and len(walk) < MAX_NODES:
            walk += rng.choice(EDGES[walk[-1]])
        rows.append({"prompt": walk[0], "completion": walk[1:], "reward": optimality(walk)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fmean(row["reward"] for row in rows)


def write_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    tokens = ["<end>", GOAL, *EDGES]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokens), "n_positions": 256, "n_embd": 64, "n_layer": 2, "n_head": 4}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def prepare(folder: Path) -> float:
    write_model(folder / "model")
    return write_walks(folder / "walks.jsonl")


if __name__ == "__main__":
    target = Path(sys.argv[1] if len(sys.argv) > 1 else "random_walks")
    print(f"Wrote {target}. The walks' mean optimality is {prepare(target):.3f}.")
