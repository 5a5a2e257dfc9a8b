"""A branch keeps a copy of its parent's history, so that it reads whole wherever the parent goes."""

import json
import logging
import os
import shutil
from itertools import groupby
from pathlib import Path

from ...core.disk import replace_file
from ...orchestrator.batches.run_log import EVALS, METRICS
from .curves import Curves
from .run_files import PARENT, RunFiles

logger = logging.getLogger(__name__)


def copy_parent_history(checkpoint: Path, step: int, folder: Path) -> None:
    """`checkpoint` is the path that the user gave. Nothing in it, or in its run, leads to another file."""
    # Not resolved, since checkpoints/ may be a link to another disk.
    store = Path(os.path.abspath(checkpoint)).parent  # noqa: PTH100
    if store.name != "checkpoints":
        return
    parent, target = RunFiles(store.parent, is_trusted=False), folder / PARENT
    try:
        if not (rows := [row for row in parent.metrics() if row["step"] <= step]):
            return
        (target / EVALS).mkdir(parents=True, exist_ok=True)
        files = {at: path for at, path in parent.eval_files().items() if at <= step}
        # Only each grader's first and last evaluation are ever compared.
        for _, steps in groupby(files, Curves(rows).eval_grader):
            first, *later = steps
            for at in [first, *later[-1:]]:
                shutil.copyfile(files[at], target / EVALS / files[at].name)
        replace_file(target / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
    except OSError as error:
        logger.warning("The history of %s was not copied, so reports will lack it: %s", store.parent, error)
