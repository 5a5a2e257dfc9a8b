"""What a model's tokenizer rules out before anything is sampled."""

import re

from ...core.errors import UserError
from ...data.problems import Catalog, ProblemSet
from ...model.tokenizer import ChatTokenizer


def refuse_unembedded_tokens(tokenizer: ChatTokenizer, *problem_sets: ProblemSet | None) -> None:
    """Tokens may have been added to a tokenizer, and not to its model. Only then are the prompts read."""
    size = tokenizer.embedding_size
    missing = {text: token for token, text in tokenizer.added_tokens.items() if size and token >= size}
    if not missing:
        return
    tokenizer.chat.check_embedded()
    pattern = re.compile("|".join(map(re.escape, missing)))
    for catalog in map(Catalog, filter(None, problem_sets)):
        for problem in map(catalog.problem, range(len(catalog))):
            prompt = problem.prompt
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if found := pattern.search("\n".join(str(message.get("content")) for message in messages)):
                try:
                    tokenizer.check_embedded([missing[found[0]]])
                except UserError as error:
                    raise UserError(f"Problem {problem.id}: {error}") from None
