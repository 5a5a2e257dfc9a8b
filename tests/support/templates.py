"""Real models' chat templates, read from TRL's wheel, each on a tiny tokenizer that has its markers."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from rl.model.tokenizer import ChatTokenizer
from tests.support.models import build_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_MARKERS = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>"
)

# The files that end in _training are TRL's own edits.
SOURCES = {
    file.stem: file.read_text()
    for file in sorted(FOLDER.glob("*.jinja"))
    if not file.stem.endswith("_training")
}
WITH_TOOLS_OR_REASONING = [name for name, text in SOURCES.items() if re.search("tool|function|think", text)]

OPENS_THINK = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is not defined or enable_thinking %}<think>\n"
    "{% else %}<think></think>\n{% endif %}{% endif %}"
)


@cache
def raw_tokenizer(name):
    """transformers' own. It names an end token of its own, so the template's have to be found."""
    tokenizer = build_tokenizer()
    tokenizer.chat_template = SOURCES[name]
    markers = sorted(set(_MARKERS.findall(SOURCES[name])))
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": markers}
    )
    return tokenizer


def family_tokenizer(name, **template_kwargs):
    raw = raw_tokenizer(name)
    return ChatTokenizer(raw, frozenset({raw.eos_token_id}), 8192, template_kwargs=template_kwargs)
