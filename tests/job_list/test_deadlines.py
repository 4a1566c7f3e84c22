"""Deadlines as people type them."""

import time
from datetime import datetime, timedelta

import pytest

from blockq.protocol.errors import SetupError
from blockq.settings.deadlines import parse_deadline

# In the night after it, Berlin's clocks go forward.
NOW = datetime.fromisoformat("2031-03-29T22:00+01:00").timestamp()


@pytest.fixture(autouse=True)
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("07:00", "2031-03-30T07:00+02:00"),
        ("7am", "2031-03-30T07:00+02:00"),
        ("23:30", "2031-03-29T23:30+01:00"),
        ("11:30 PM", "2031-03-29T23:30+01:00"),
        ("22:00", "2031-03-30T22:00+02:00"),
        ("12am", "2031-03-30T00:00+01:00"),
        ("tomorrow 23:00", "2031-03-30T23:00+02:00"),
        ("2031-04-02", "2031-04-02T23:59:59+02:00"),
        ("2031-04-02 07:00", "2031-04-02T07:00+02:00"),
        ("2031-04-02T07:00Z", "2031-04-02T07:00+00:00"),
        ("90m", "2031-03-29T23:30+01:00"),
        ("1h30m", "2031-03-29T23:30+01:00"),
        ("in 1.5 hours", "2031-03-29T23:30+01:00"),
        ("2d", "2031-03-31T22:00+01:00"),
        (timedelta(minutes=90), "2031-03-29T23:30+01:00"),
        (datetime(2031, 4, 2, 7), "2031-04-02T07:00+02:00"),
    ],
)
def test_deadline_is_the_moment_that_was_meant(given, expected):
    assert parse_deadline(given, NOW) == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    "given", ["", "7", "soon", "25:00", "13pm", "-5m", "999999999d", 7, "\ud800"]
)
def test_what_is_no_deadline_is_refused_with_examples(given):
    with pytest.raises(SetupError, match=r"a time .* a date .* a duration"):
        parse_deadline(given, NOW)


@pytest.mark.parametrize("given", ["2031-03-28", "today 07:00", "0s", timedelta(hours=-1)])
def test_deadline_in_the_past_is_refused(given):
    with pytest.raises(SetupError, match="has passed"):
        parse_deadline(given, NOW)
