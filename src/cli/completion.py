"""Shell completion. The shell asks `rl --complete WORDS...`, so its script never goes out of date."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, get_args, get_origin

from ..core.config import flag_name
from ..core.errors import UserError
from ..run.config import RunConfig
from .settings.resolve import ALIASES
from .settings.schema import Shape, walk

_SCRIPTS = {
    "bash": """\
_rl_complete() {
    local IFS=$'\\n' line=${COMP_LINE:0:COMP_POINT} words
    IFS=$' \\t' read -ra words <<<"$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    COMPREPLY=($("$1" --complete "${words[@]:1}" 2>/dev/null))
    if [[ ${words[${#words[@]} - 1]} == @* ]]; then
        # Whether @ is part of the word that gets replaced depends on COMP_WORDBREAKS.
        COMPREPLY=($(compgen -P "${2%%[!@]*}" -f -X '!*.toml' -- "${2#@}")
                   $(compgen -P "${2%%[!@]*}" -S / -d -- "${2#@}"))
        [[ ${COMPREPLY[*]} == */ ]] && compopt -o nospace 2>/dev/null
    fi
    return 0
}
complete -o default -F _rl_complete rl""",
    "zsh": """\
_rl_complete() {
    compset -P '@' && { _files -g '*.toml'; return }
    local -a found=(${(f)"$(${words[1]} --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    (( $#found )) && compadd -a found || _files
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit }
compdef _rl_complete rl""",
    "fish": """\
function __rl_complete
    set -l word (commandline -ct)
    if string match -q -- '@*' "$word"
        __fish_complete_path (string sub -s 2 -- $word) | string replace -r '^' @
    else
        rl --complete (commandline -opc)[2..] "$word" 2>/dev/null | grep . ; or __fish_complete_path "$word"
    end
end
complete -c rl -f -a '(__rl_complete)'""",
}
_OWN_FLAGS = ("--version", "--completion")
_TAKE_RUN_FLAGS = ("train", "check", "eval", "stage", "sweep")


def script(shell: str) -> str:
    if shell not in _SCRIPTS:
        raise UserError(f"--completion takes the name of a shell: {', '.join(_SCRIPTS)}.")
    return _SCRIPTS[shell]


def complete(words: Sequence[str], commands: Collection[str], load: Callable[[str], Any]) -> list[str]:
    """What the last of `words` can become. Nothing leaves it to the shell, which offers files."""
    *before, word = words or [""]
    name = before.pop(0) if before and before[0] in commands else "train"
    command = load(name)
    subcommands = getattr(command, "commands", {})
    if before and before[0] in subcommands:
        command, subcommands = subcommands[before.pop(0)], {}
    if word.startswith("-"):
        found = [*_flags(command), *_config_flags(name), *(_OWN_FLAGS if name == "train" else ())]
    elif before:
        found = _values(before[-1], command, name)
    else:
        found = list(commands if name == "train" else subcommands)
    return sorted({text for text in found if text.startswith(word)})


def _flags(command: Any) -> list[str]:
    names = [name for option in command.params for name in (*option.opts, *option.secondary_opts)]
    return ["--help", *(name for name in names if name.startswith("--"))]


def _config_flags(command: str) -> dict[str, Shape]:
    flags: dict[str, Shape] = {}
    root = Shape.of(RunConfig)
    for key, _ in walk(RunConfig) if command in _TAKE_RUN_FLAGS else ():
        shape = root.at(key)
        short = [(alias, *key[len(full) :]) for alias, full in ALIASES.items() if key[: len(full)] == full]
        for flag in map(flag_name, [key, *short]):
            flags[flag] = shape
            if shape.is_switch or (shape.is_table and shape.is_optional):
                flags[f"--no-{flag[2:]}"] = Shape(())
    return flags


def _values(flag: str, command: Any, name: str) -> list[str]:
    if flag == "--completion":
        return list(_SCRIPTS)
    for option in command.params:
        if flag in option.opts:
            return [item.value for item in option.shell_complete(None, "")]
    options = _config_flags(name).get(flag, Shape(())).options
    return [str(value) for option in options if get_origin(option) is Literal for value in get_args(option)]
