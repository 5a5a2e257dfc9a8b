#!/usr/bin/env python3
"""Runs a benchmark. Each compares things within its own run, and exits 1 if it misses a target."""

import argparse
import importlib
import sys

from bootstrap import ROOT, enter_venv

if __name__ == "__main__":
    names = sorted(path.stem for path in (ROOT / "scripts" / "benchmarks").glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="against_trl", choices=names)
    name = parser.parse_args().name
    enter_venv("bench")
    sys.exit(importlib.import_module(f"benchmarks.{name}").main() is False)
