"""The policy's decisions, with no server and no clock."""

import pytest

from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.retry import (
    TRIES,
    Action,
    Decision,
    RetryPolicy,
    RetryState,
    Throttle,
)

RETRY, GIVE_UP = Decision(Action.RETRY), Decision(Action.GIVE_UP)
PROBE, AWAIT_SERVER = Decision(Action.PROBE), Decision(Action.AWAIT_SERVER)
DISCONNECTED = UpstreamError("ReadError")


@pytest.fixture(autouse=True)
def short_delays():
    """Nothing waits here, so the real delays stay."""


@pytest.fixture
def policy():
    return RetryPolicy(concurrency=16)


@pytest.fixture
def call():
    return RetryState()


def http(status, said="", retry_after=0.0):
    return UpstreamError.of(status, said, retry_after)


def fail(policy, call, error, now=1000.0, server_fails=False):
    """The outcome of a call that fails at once, while the server fails all others or none."""
    decision = policy.failed(call, error, now, now)
    if decision.action is Action.PROBE:
        decision = policy.probed(call, error, [error] * server_fails, now)
    if decision.action is Action.AWAIT_SERVER:
        decision = policy.server_works(call, error, server_fails, now)
    return decision


def test_delays_double_up_to_five_seconds_and_the_last_try_is_alone(policy, call):
    delays, alone = [], []
    for _ in range(TRIES - 1):
        delays.append(fail(policy, call, http(500)).delay)
        alone.append(call.alone)
    assert delays == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5.0]
    assert alone == [False] * 6 + [True]
    assert fail(policy, call, http(500)) == GIVE_UP


def test_call_that_times_out_is_given_up_without_a_try_alone(policy, call):
    for _ in range(TRIES - 1):
        assert fail(policy, call, UpstreamError("TimeoutError")).action is Action.RETRY
        assert not call.alone
    assert fail(policy, call, UpstreamError("TimeoutError")) == GIVE_UP


@pytest.mark.parametrize("status", [400, 401, 402, 404, 429, 500, 503])
def test_server_that_fails_every_call_costs_no_try(policy, call, status):
    decisions = [fail(policy, call, http(status), now, server_fails=True) for now in range(100)]
    assert decisions == [RETRY] * 100 and not call.failures


def test_crashes_count_only_once_the_call_runs_alone(policy, call):
    for _ in range(3):
        assert not call.alone
        assert fail(policy, call, DISCONNECTED, server_fails=True) == RETRY
    assert call.alone and not call.failures
    actions = [fail(policy, call, DISCONNECTED, server_fails=True).action for _ in range(TRIES)]
    assert actions == [Action.RETRY] * (TRIES - 1) + [Action.GIVE_UP]


@pytest.mark.parametrize(
    ("met", "decision"),
    [
        ([], GIVE_UP),
        ([http(400, "'max_tokens' is too low")], GIVE_UP),
        ([http(400, "account 18 is suspended")], AWAIT_SERVER),
        ([DISCONNECTED], AWAIT_SERVER),
    ],
)
def test_refusal_is_the_requests_unless_the_probe_casts_doubt(policy, call, met, decision):
    refusal = http(400, "account 17 is suspended")
    assert policy.failed(call, refusal, 0, 1) == PROBE
    assert policy.probed(call, refusal, met, 2) == decision


def test_prompt_beyond_the_context_is_given_up_with_no_probe(policy, call):
    assert policy.failed(call, http(400, "exceeds the context length"), 0, 1) == GIVE_UP


def test_route_that_a_working_server_lacks_is_not_tried_again(policy, call):
    assert fail(policy, call, http(404)) == GIVE_UP
    assert fail(policy, call, http(404, "model m not found")).action is Action.RETRY


def test_short_retry_after_stops_all_calls_unproven_but_only_once_for_a_call(policy, call):
    busy = http(429, retry_after=0.5)
    assert policy.failed(call, busy, 10, 10) == RETRY
    assert (policy.throttle.allowed(10.4), policy.throttle.allowed(10.5)) == (0, 8)
    assert policy.failed(call, busy, 11, 11) == PROBE


def test_short_retry_after_needs_proof_for_a_minute_after_one_was_for_a_single_call(policy, call):
    assert fail(policy, call, http(429, retry_after=30), now=10) == Decision(Action.RETRY, 30)
    assert policy.throttle.allowed(10) == 16
    assert policy.failed(RetryState(), http(429, retry_after=0.5), 69, 69) == PROBE
    assert policy.failed(RetryState(), http(429, retry_after=0.5), 70, 70) == RETRY


@pytest.mark.parametrize(("status", "later"), [(429, Action.GIVE_UP), (402, Action.RETRY)])
def test_quota_that_no_call_fits_is_waited_for_and_credit_without_end(policy, call, status, later):
    for now in range(1, 2 * TRIES):
        assert fail(policy, call, http(status), now).action is Action.RETRY
    assert policy.starved == str(http(status))
    assert fail(policy, call, http(status), now=70).action is later


@pytest.mark.parametrize(("other_waited", "last"), [(False, Action.GIVE_UP), (True, Action.RETRY)])
def test_call_over_the_quota_is_given_up_if_others_never_are(policy, call, other_waited, last):
    other = RetryState()
    if other_waited:
        fail(policy, other, http(402), now=1)
    for now in range(1, TRIES):
        fail(policy, call, http(402), now)
    policy.succeeded(other, now=20)
    assert fail(policy, call, http(402), now=21).action is last


def test_calls_that_fail_together_are_throttled_and_one_alone_is_not(policy):
    policy.failed(RetryState(), http(500), sent_at=1, now=2)
    assert policy.throttle.allowed(100) == 16
    policy.failed(RetryState(), http(500), sent_at=1, now=3)
    assert policy.throttle.allowed(100) == 8


def test_throttle_halves_once_for_a_burst_and_grows_back():
    throttle = Throttle(16)
    for _ in range(10):
        throttle.refused(now=100, retry_after=0)
    assert (throttle.allowed(100), throttle.allowed(200)) == (0, 8)
    for _ in range(100):
        throttle.succeeded()
    assert throttle.allowed(200) == 16
