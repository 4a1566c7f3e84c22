from hypothesis import given, settings
from hypothesis import strategies as st

from blockq.worker.engine.text.stops import StopMatcher


def test_start_of_a_stop_string_is_held_until_it_is_decided():
    matcher = StopMatcher(["END"])
    assert [matcher.feed(piece) for piece in ("a E", "N", "d EN", "D b")] == ["a ", "", "ENd ", ""]
    assert matcher.stopped


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_outcome_does_not_depend_on_the_pieces(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(ending)]
    matcher = StopMatcher(stops)
    assert "".join(map(matcher.feed, pieces)) + matcher.feed("", final=True) == expected
    assert matcher.stopped == (expected != text)
