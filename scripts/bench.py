#!/usr/bin/env python3
"""Runs benchmarks. Each compares things within its own run; a missed target makes the exit status 1."""

import argparse
import importlib
import sys

from bootstrap import ROOT, enter_venv

AGAINST_TRL = ["short_completions", "long_completions", "server"]

if __name__ == "__main__":
    known = sorted(path.stem for path in (ROOT / "scripts" / "benchmarks").glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; by default {' '.join(AGAINST_TRL)}")
    names = parser.parse_args().names or AGAINST_TRL
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(known)}")
    enter_venv("bench")
    from rl.model.devices import cpu_has_bfloat16

    print(f"This CPU {'has' if cpu_has_bfloat16() else 'lacks'} the AVX512-BF16 instructions.")
    missed = False
    for name in names:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
        missed |= benchmark.main() is False
    sys.exit(missed)
