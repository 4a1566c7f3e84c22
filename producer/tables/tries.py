"""The tries of one step for one row: judging each, asking again, and what they come to."""

import zlib
from collections import Counter

import msgspec
from msgspec.structs import replace

from blockq.producer.tables.checks import Check, WholeRow
from blockq.producer.tables.prompts.recipe import Step
from blockq.producer.tables.prompts.rows import Answer
from blockq.producer.tables.unusable import UNUSABLE, as_made, fault_of, rejected
from blockq.protocol.errors import Code
from blockq.protocol.request import Request
from blockq.protocol.result import Choice, Result, variants

_TEMPERATURE = 0.8  # of a further try, at least: a lower one mostly gives the same answer again
_NO_ARRAY = "the answer is no JSON array, so it cannot explode; give the json_schema of an array"


class Tries(msgspec.Struct):
    """With `n` variants, those that pass are kept, until the tries have brought `n` of them."""

    rejections: int = 0
    passed: list[Choice] = []
    failures: list[Result] = []  # of the last try, one for each variant

    def judge(
        self, step: Step, check: Check, request: Request, result: Result, row: WholeRow
    ) -> Result:
        """Returns it as the journal is to have it. It may come from there, too."""
        verdict = result.error_code, result.error_field
        if verdict == (Code.CHECK_FAILED, check.fingerprint) and not result.choices:
            self.rejections, self.failures = self.rejections + 1, [result]
            return result  # a check never sees again what it has rejected
        result, self.failures = as_made(result), []
        if result.status != "done":
            return result
        for variant in variants(result):
            fault = fault_of(request, variant) if request.kind == "generate" else None
            if not (fault or check.is_empty or variant.get("tool_calls")):
                reason = check.fault(variant["text"], row)
                fault = (Code.CHECK_FAILED, reason) if reason else None
            if fault:
                failure = rejected(result, variant, *fault)
                self.failures.append(replace(failure, error_field=check.fingerprint))
            elif step.explode and request.n == 1 and _items(variant["text"]) is None:
                self.failures.append(rejected(result, variant, Code.CHECK_FAILED, _NO_ARRAY))
            else:
                self.passed.append(variant)
        self.rejections += bool(self.failures)
        return self.failures[0] if self.failures else result

    def is_enough(self, request: Request) -> bool:
        return len(self.passed) >= request.n

    def have_ended(self, step: Step, request: Request, last: Result) -> bool:
        """A run that tries a failed row again gives it all its tries anew, and counts on."""
        if last.error_code not in UNUSABLE or self.is_enough(request):
            return True
        return not _samples(request) or self.rejections % step.most_tries == 0

    def next_request(self, request: Request, key: str) -> Request:
        """`key` tells equal rows apart, so that each draws its own answer."""
        if not (self.rejections and _samples(request)):
            return request
        return replace(
            request,
            seed=(zlib.crc32(key.encode()) + self.rejections) % 2**31,
            temperature=max(request.temperature or 0.0, _TEMPERATURE),
            top_k=None if request.top_k == 1 else request.top_k,
            top_p=request.top_p or None,
        )

    def answers(self, step: Step, request: Request, last: Result) -> list[Answer | None]:
        """One for each row that they make. `last` is what `judge` returned last."""
        if last.status != "done" and last.error_code not in UNUSABLE:
            return [Answer(last)]
        if request.n > 1:
            return self._of_variants(step, request, as_made(last))
        if last.status != "done":
            return [self._failure(step, request, last)]
        if not step.explode:
            return [Answer(last, votes=1 if step.vote else None)]
        items = _items(last.text) or [None]  # an empty list must not lose its row
        return _counted_once([None if x is None else Answer(replace(last, text=x)) for x in items])

    def _of_variants(self, step: Step, request: Request, last: Result) -> list[Answer | None]:
        passed = [each | {"index": at} for at, each in enumerate(self.passed[: request.n])]
        failures = self.failures[: request.n - len(passed)]
        if step.explode:
            each_alone = [Answer(_alone(last, variant)) for variant in passed]
            each_alone += [self._failure(step, request, replace(f, choices=None)) for f in failures]
            return _counted_once([*each_alone])
        if step.vote and passed:
            ballots = [_ballot(variant["text"]) for variant in passed]
            ((winner, votes),) = Counter(ballots).most_common(1)  # in a tie, the first
            return [Answer(_alone(last, passed[ballots.index(winner)], passed), votes)]
        if failures:
            return [self._failure(step, request, failures[0])]
        return [Answer(_alone(last, passed[0], passed) if self.rejections else last)]

    def _failure(self, step: Step, request: Request, result: Result) -> Answer:
        tried = step.most_tries > 1 and _samples(request)
        error = f"{result.error} (the last of {self.rejections} tries)" if tried else result.error
        return Answer(replace(result, error=error, error_field=None))


def _samples(request: Request) -> bool:
    """Whether asking again can give another answer."""
    return request.kind == "generate" and not request.labels


def _items(text: str) -> list[str | None] | None:
    """Text as it is, and any other item as JSON."""
    try:
        items = [bytes(item) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
        return [
            msgspec.json.decode(item) if item[:1] == b'"' or item == b"null" else item.decode()
            for item in items
        ]
    except (msgspec.DecodeError, RecursionError):
        return None


def _ballot(text: str) -> bytes:
    """Equal for answers that differ only in the space around them, or in how JSON is laid out."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text), order="sorted")
    except (msgspec.DecodeError, RecursionError):
        return text.strip().encode()


def _alone(result: Result, variant: Choice, choices: list[Choice] | None = None) -> Result:
    own = {name: variant.get(name) for name in Choice.__optional_keys__}
    return replace(
        result, text=variant["text"], finish_reason=variant["finish_reason"], choices=choices, **own
    )


def _counted_once(answers: list[Answer | None]) -> list[Answer | None]:
    """The request's tokens stand in the first of its rows, so that a column's sum is right."""
    for at, answer in enumerate(answers):
        if at and answer:
            result = replace(answer.result, prompt_tokens=0, cached_tokens=0, completion_tokens=0)
            answers[at] = Answer(result)
    return answers
