import pytest
from pydantic import ValidationError

from rl.cli.settings.flags import parse_table
from rl.core.errors import UserError
from rl.orchestrator.clients.config import ClientConfig


@pytest.mark.parametrize("text", ["http://a:1, http://b:1/v1/", '["http://a:1/v1", "http://b:1"]'])
def test_several_servers_are_given_as_a_list_or_with_commas(text):
    assert parse_table(ClientConfig, ["--base-url", text]).base_urls == ["http://a:1/v1", "http://b:1/v1"]


@pytest.mark.parametrize(
    "given",
    [
        [],
        ["http://a", "http://a/v1"],
        "a:8000",
        "http://a:port",
        "http://a,",
        "http://a http://b",
        ["http://u:p@a"],
    ],
)
def test_addresses_that_cannot_be_meant_are_refused(given):
    with pytest.raises(ValidationError):
        ClientConfig(base_url=given)


def test_only_a_key_variable_that_the_user_named_must_be_set(monkeypatch):
    assert ClientConfig().read_key() is None
    monkeypatch.setenv("MY_KEY", "")
    with pytest.raises(UserError, match="MY_KEY"):
        ClientConfig(api_key_var="MY_KEY").read_key()
    monkeypatch.setenv("MY_KEY", "secret\r\n")
    assert ClientConfig(api_key_var="MY_KEY").read_key() == "secret"
