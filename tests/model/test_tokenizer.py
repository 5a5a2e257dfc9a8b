import datetime
import shutil

import pytest

from rl.core.errors import UserError
from rl.model.tokenizer import ChatTokenizer
from tests.support.models import build_tokenizer

MESSAGES = [{"role": "user", "content": "Hi é"}]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_chat_is_encoded_through_the_models_template(tiny_model):
    tokenizer = ChatTokenizer.load(tiny_model)
    ids = tokenizer.chat.encode(tokenizer.chat.render(MESSAGES))
    assert tokenizer.decode(ids, False) == "<|start|>user\nHi é<|end|>\n<|start|>assistant\n"
    assert tokenizer.decode(ids) == "user\nHi é\nassistant\n"
    assert tokenizer.context_length == 512


def test_a_model_without_a_template_gets_plain_text(folder):
    (folder / "chat_template.jinja").unlink()
    tokenizer = ChatTokenizer.load(folder)
    assert tokenizer.chat.render(MESSAGES) == "User: Hi é\n\nAssistant:"
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert tokenizer.chat.render(MESSAGES, tools=tools).startswith(
        'User: You can use these tools:\n{"name": "f"}'
    )


def test_a_templates_refusal_is_passed_on(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(UserError, match="Roles must alternate"):
        ChatTokenizer.load(folder).chat.render(MESSAGES)


def test_end_tokens_come_from_every_file_that_names_some(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert ChatTokenizer.load(folder).end_token_ids == {3, 4, 257}


def test_the_fingerprint_survives_saving_and_follows_the_vocabulary(tiny_model, folder):
    tokenizer = ChatTokenizer.load(tiny_model)
    tokenizer.save(folder)
    assert ChatTokenizer.load(folder).fingerprint == tokenizer.fingerprint
    larger = build_tokenizer()
    larger.add_tokens(["new"])
    larger.save_pretrained(folder)
    assert ChatTokenizer.load(folder).fingerprint != tokenizer.fingerprint


def test_a_folder_without_a_tokenizer_is_refused(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        ChatTokenizer.load(folder)


@pytest.mark.parametrize("pattern", ["%d %b %Y", "%Y-%m-%d", "%A, %B %-d at %H:%M"])
def test_a_pinned_date_is_printed_as_strftime_would_and_the_rest_is_untouched(tiny_model, tmp_path, pattern):
    folder = shutil.copytree(tiny_model, tmp_path / "dated")
    template = (
        f"  {{% if strftime_now is defined %}}\n[{{{{ strftime_now('{pattern}') + '!' }}}}]{{% endif %}}"
    )
    (folder / "chat_template.jinja").write_text(template)
    today = datetime.date(2021, 3, 4)
    tokenizer = ChatTokenizer.load(folder, today=today)
    assert tokenizer.chat.render([{"role": "user", "content": "hi"}]) == f"[{today:{pattern}}!]"
