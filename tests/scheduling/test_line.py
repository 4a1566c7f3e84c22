from blockq.protocol.request import Request
from blockq.worker.scheduling.line import PATIENCE, Line


def fill(line, name, count, tokens=10, **fields):
    for index in range(count):
        line.add((name, index), (name, index), Request(max_tokens=1, **fields), tokens)


def names(line, count):
    return [line.pop()[0] for _ in range(count)]


def test_higher_priorities_go_first_and_each_keeps_its_order():
    line = Line()
    for priority in ("bulk", "normal", "interactive"):
        fill(line, priority, 3, priority=priority)
    expected = [(name, index) for name in ("interactive", "normal", "bulk") for index in range(3)]
    assert list(iter(line.pop, None)) == expected


def test_lower_priorities_still_advance():
    line = Line()
    for priority in ("bulk", "normal", "interactive"):
        fill(line, priority, 200, priority=priority)
    served = names(line, 10 * (PATIENCE + 1) + 1)
    assert served.count("bulk") == served.count("normal") == 10


def test_tenants_share_tokens_rather_than_requests():
    line = Line()
    fill(line, "long", 100, tokens=99, tenant="long")
    fill(line, "short", 100, tokens=9, tenant="short")
    assert names(line, 55).count("long") == 5


def test_late_tenant_neither_waits_nor_takes_over():
    line = Line()
    fill(line, "early", 1000, tenant="early")
    names(line, 500)
    fill(line, "late", 100, tenant="late")
    assert names(line, 20).count("late") == 10


def test_sending_one_at_a_time_wins_no_larger_share():
    line = Line()
    fill(line, "steady", 100, tokens=9, tenant="steady")
    fill(line, "drip", 1, tokens=99, tenant="drip")
    drips = 0
    for _ in range(55):
        if line.pop()[0] == "drip":
            drips += 1
            fill(line, "drip", 1, tokens=99, tenant="drip")
    assert drips == 5


def test_removed_item_leaves_the_counts():
    line = Line()
    fill(line, "a", 2, priority="bulk")
    assert line.remove(("a", 0)) == ("a", 0)
    assert line.remove(("a", 0)) is None
    assert (line.waiting("bulk"), line.waiting("normal"), len(line)) == ((1, 10), (0, 0), 1)
    assert line.pop("normal") is None
    assert line.pop("bulk") == ("a", 1)
