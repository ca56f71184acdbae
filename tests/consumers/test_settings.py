import pytest

from russet.consumers.settings import read_settings
from russet.errors import UserError


@pytest.mark.parametrize(("text", "pauses"), [("pause", True), (" Pause", True), ("WORK", False), ("", False)])
def test_the_battery_setting_is_read_in_any_letter_case(monkeypatch, text, pauses):
    monkeypatch.setenv("RUSSET_ON_BATTERY", text)
    assert read_settings().pause_on_battery is pauses


@pytest.mark.parametrize("text", ["pause.", "no"])
def test_a_misspelt_battery_setting_is_refused_and_does_not_drain_the_battery(monkeypatch, text):
    monkeypatch.setenv("RUSSET_ON_BATTERY", text)
    with pytest.raises(UserError, match="neither pause nor work"):
        read_settings()
