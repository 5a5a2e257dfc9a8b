#!/usr/bin/env python3
"""Rewrites the list of keys in docs/configuration.md from the config models."""

from bootstrap import ROOT, enter_venv

PAGE = ROOT / "docs" / "configuration.md"
MARK = "<!-- The rest is written by scripts/config_docs.py. -->\n"


def current_page() -> str:
    from rl.cli.settings.help import key_groups
    from rl.run.config import RunConfig

    groups = [
        f"\n### {f'`{name}`' if name else 'Shared'}\n\n```\n{lines}\n```\n"
        for name, lines in key_groups(RunConfig, 100)
    ]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(groups)


if __name__ == "__main__":
    enter_venv("")
    PAGE.write_text(current_page(), encoding="utf-8")
