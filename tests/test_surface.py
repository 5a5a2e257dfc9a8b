"""The first promise: whatever a release offered is still there."""

from pathlib import Path

from tests.support.surface import surface


def test_every_flag_key_route_and_signature_of_every_release_still_exists(tiny_model):
    releases = sorted((Path(__file__).parent / "fixtures/surface").glob("*.txt"))
    assert releases
    today = set(surface(tiny_model))
    for release in releases:
        assert [fact for fact in release.read_text().splitlines() if fact not in today] == []
