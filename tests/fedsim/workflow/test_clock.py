import time

import pytest

from fedsim import InputError
from fedsim.base.progress import untracked
from fedsim.workflow.clock import Clock, Step


@pytest.fixture
def wait(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_the_estimate_is_silent_until_it_has_measured_and_then_covers_the_whole_job(wait):
    clock = Clock(updates_expected=2)
    clock.begin([Step("round")] * 10)
    wait(30)
    assert clock.left() is None
    clock.step_done()
    wait(5)
    clock.step_done()
    # The first round's start-up is left out.
    assert clock.left() == pytest.approx(8 * 5 + 2 * 5)
    clock.begin_attacks([Step("confirm")] * 2)
    wait(10)
    # A round's time says nothing of this attack's.
    assert clock.left() is None
    clock.watching(untracked)("confirm")(1, 4)
    assert clock.left() == pytest.approx(30 + 40)


def test_the_time_of_setting_up_is_not_taken_for_the_pace(wait):
    clock = Clock()
    clock.begin_attacks([Step("lamp")])
    report = clock.watching(untracked)("lamp")
    wait(60)
    report(1, 5000)
    assert clock.left() is None
    wait(10)
    report(500, 5000)
    assert clock.left() == pytest.approx(90)


def test_updates_that_are_attacked_together_are_expected_no_longer_and_share_their_time(wait):
    clock = Clock(updates_expected=12)
    clock.begin_attacks([Step("dlg", 8), Step("dlg", 2)])
    wait(80)
    clock.step_done()
    assert clock.left() == pytest.approx(2 * 10 + 2 * 10)


def test_attacks_beyond_those_expected_count_as_the_controls(wait):
    clock = Clock(updates_expected=2, controls_expected=2)
    clock.begin_attacks([Step("dlg", 3)])
    wait(30)
    clock.step_done()
    assert clock.left() == pytest.approx(10)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5m", 90)])
def test_a_time_limit_is_read(text, seconds):
    assert Clock.limited_to(text).limit == seconds


@pytest.mark.parametrize("text", ["10", "", "0s", "-5m", "ten minutes", "10 m", "5ms"])
def test_a_time_without_its_unit_is_refused(text):
    with pytest.raises(InputError, match="such as 90s"):
        Clock.limited_to(text)
