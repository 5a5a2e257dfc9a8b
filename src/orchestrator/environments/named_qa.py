"""`qa` as one of a run's environments."""

from datasets import Dataset

from orchestrator.environments.columns import check_problems, user_columns
from orchestrator.environments.mixing import own_rows
from orchestrator.environments.qa import QAEnvironment
from orchestrator.environments.qa_config import QAArgs
from rlcore.tables import read_table


class NamedQA(QAEnvironment):
    """Of a buffer of several environments it checks only its own rows: others may have no answer."""

    def __init__(self, args: QAArgs, name: str) -> None:
        super().__init__(args)
        self._name = name

    def _read(self, name: str, split: str | None, subset: str | None) -> Dataset:
        dataset = own_rows(read_table(name, split, subset=subset), self._name)
        check_problems(dataset, name, self._columns, answer_for=self._rubric.answer_needed_by)
        self._rubric.check_arguments(user_columns(dict.fromkeys(dataset.column_names)))
        return dataset
