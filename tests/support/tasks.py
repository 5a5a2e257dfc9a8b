"""Tasks built from config tables, as a run builds them."""

import json

from pydantic import TypeAdapter

from rl.data.problems import Catalog
from rl.orchestrator.environments.config import EnvironmentConfig
from rl.orchestrator.environments.task import load_task


def task_of(*tables, holdout=None):
    return load_task(
        [TypeAdapter(EnvironmentConfig).validate_python(table) for table in tables], holdout=holdout
    )


def problems_of(problem_set):
    catalog = Catalog(problem_set)
    return [catalog.problem(row) for row in range(len(catalog))]


def qa_table(path, rows, **keys):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"id": "qa", "args": {"dataset_name": str(path)}, **keys}
