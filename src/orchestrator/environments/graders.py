"""A fingerprint of what decides an environment's scores. Scores are comparable only under the same one."""

import ast
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.objects import given_objects
from ...core.plugins import plugin_file, split_spec
from ...core.seeds import derive_seed
from ..rewards.config import FunctionReward, RewardConfig
from .config import AgentConfig, EnvironmentConfig, QAConfig, ReverseTextConfig, VerifiersConfig

# Known by its form too, since a run goes on when its data file is gone.
_FILE_PATH = re.compile(r"([/~]|\.\.?/)[^\n]*\.\w+|[^\s:]+\.\w+")


def fingerprint(config: EnvironmentConfig) -> int:
    """The same for other problems, under another name, and after its files have moved or gone."""
    if isinstance(config, QAConfig):
        rewards = sorted(_reward(each) for each in config.args.reward if each.weight)
        base = config.args.answer_index_base
        on_error = config.args.error_reward if isinstance(config, AgentConfig) else None
        later = [*([] if base is None else [base]), *([] if on_error is None else ["error", on_error])]
        return _number([rewards, config.args.answer_column, *later])
    if isinstance(config, ReverseTextConfig):
        return _number([config.id, config.args.unit])
    args = config.args.env_args if isinstance(config, VerifiersConfig) else config.args
    own = {name: _without_folders(args[name]) for name in args if not name.startswith(("dataset_", "eval_"))}
    return _number([_code(config.user_code()[0]), own])


def run_fingerprint(configs: Sequence[EnvironmentConfig]) -> int:
    each = sorted(map(fingerprint, configs))
    return each[0] if len(each) == 1 else _number(each)


def _reward(reward: RewardConfig) -> str:
    # Without defaults, so that a new key leaves every fingerprint as it is.
    table = reward.model_dump(exclude={"name", "base_url", "api_key_var"}, exclude_defaults=True)
    code = {"function": _code(reward.function)} if isinstance(reward, FunctionReward) else {}
    return json.dumps(table | {"type": reward.type} | code, sort_keys=True)


def _code(spec: str) -> str:
    """Comments and layout do not count. Neither do the files that it imports, which only running it tells."""
    if spec in given_objects:
        return given_objects[spec].digest
    file = plugin_file(spec)
    try:
        return f"{split_spec(spec)[1]}: {ast.unparse(ast.parse(file.read_bytes()))}" if file else spec
    except (OSError, SyntaxError, ValueError):  # Loading it will say so.
        return spec


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_folders(inner) for inner in value]
    if not isinstance(value, str):
        return value
    source = split_spec(value)[0]
    is_a_file = _FILE_PATH.fullmatch(source) or os.path.isfile(os.path.expanduser(source))  # noqa: PTH111, PTH113
    return Path(value).name if is_a_file else value


def _number(value: Any) -> int:
    """Small enough for any reader of JSON or CSV, and never 0."""
    return derive_seed(json.dumps(value, sort_keys=True, default=str)) % (2**31 - 1) + 1
