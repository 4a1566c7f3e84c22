"""The sequence that generates a reply, token by token."""

from time import perf_counter

from blockq.protocol.errors import InvalidRequest
from blockq.protocol.result import Choice, FinishReason, Piece, TokenLogprob
from blockq.worker.engine.local.sequences import LocalTask, TaskSequence
from blockq.worker.engine.loops import loop_detector
from blockq.worker.engine.sampling.draw import Penalties
from blockq.worker.engine.sampling.guide import Guide, GuideRules, Mask, only_token
from blockq.worker.engine.sampling.shipped import BanRules, Bans
from blockq.worker.engine.schemas.unique import check_unique_items
from blockq.worker.engine.text.reply import Reply, ReplyRules

_SLOW_SECONDS = 0.002  # for a token's mask and text. A step has only so much time for slower ones


class Variant(TaskSequence):
    __slots__ = ("adjusted", "done", "draws", "end_tokens", "ends_at", "quiet_until", "row")

    def __init__(
        self,
        task: LocalTask,
        head: list[int],
        index: int,
        reply: ReplyRules,
        guide: GuideRules | None,
        bans: BanRules | None,
    ) -> None:
        super().__init__(task, head)
        request, sampling = task.request, task.sampling
        self.index = index
        self.reply = Reply(reply, request, index)
        self.guide = Guide(guide, thinking=self.reply.thinking) if guide else None
        self.penalties = Penalties(sampling, head) if sampling.penalizes else None
        self.bans = Bans(bans, head, task.prompt.tokens) if bans else None
        scored = request.logprobs is not None and not request.labels
        self.logprobs: list[TokenLogprob] | None = [] if scored else None
        self.done = not task.max_tokens
        self.draws = bool(sampling.temperature)
        self.row = sampling.row(index, 1 - len(head))  # so that `wanted` counts as the position
        self.adjusted = bool(scored or self.guide or self.penalties or sampling.bias or bans)
        self.end_tokens = task.end_tokens
        self.ends_at = len(head) + task.max_tokens - 2  # the `wanted` that gives its last token
        self.reason: FinishReason = "length"
        self._loop = loop_detector(request, len(head))
        # Before this `wanted`, a token that is no end token only has to be appended.
        self.quiet_until = self._next_look()
        self._pushed = len(head)  # tokens that the reply has got
        self._streamed = len(head)  # tokens that pieces have carried,
        self._told = 0, 0, 0  # and how much of the text, the thoughts and the calls
        self.opening = 0  # tokens that were forced before its first step
        self._masks: dict[int, Mask | None] = {}  # of its next token, by their width
        self._mask_seconds = 0.0
        self._took(guide.grammar.seconds if guide and guide.grammar else 0.0)

    @property
    def has_thought(self) -> bool:
        return bool(self.guide and self.guide.has_thought)

    def resume(self, published: Piece) -> Piece | None:
        """Go through what an earlier worker made. Returns whatever it had yet to stream."""
        self._told = len(published.text), len(published.reasoning), len(published.tool_calls)
        for token in published.token_ids:
            if not self.done:
                self._advance(token)
        self._streamed = len(self.tokens)
        if self.logprobs is not None:
            self.logprobs += published.logprobs or []
        return self._piece()

    def open(self) -> Piece | None:
        """Take the tokens that it must begin with. They are streamed with the next, if any."""
        self.opening = self._take_forced()
        return self._piece() if self.opening and self.done and self.request.stream else None

    def accept(self, token: int) -> Piece | None:
        """It also takes the tokens that must follow this one."""
        if self.task.failure:
            raise self.task.failure
        began = perf_counter() - self._mask_seconds
        self._advance(token)
        count = 1 + self._take_forced()
        piece = self._piece() if self.request.stream else None
        seconds, self._mask_seconds = perf_counter() - began, 0.0
        self._took(seconds / count)
        self.task.work.seconds += seconds
        return piece

    def allowed(self, width: int) -> Mask | None:
        """A grammar that fails has first done all the work that it may, so only one gets to."""
        if not self.guide or self.task.failure:
            return None
        if width in self._masks:
            return self._masks[width]
        began = perf_counter()
        try:
            return self._masks.setdefault(width, self.guide.allowed(width))
        except InvalidRequest as error:
            self.task.failure = error
            return None
        finally:
            self._mask_seconds = perf_counter() - began

    def choice(self) -> Choice:
        reply = self.reply
        choice = Choice(
            index=self.index,
            text=reply.text,
            finish_reason=self.reason,
            completion_tokens=self.position,
        )
        if self.logprobs is not None:
            choice["logprobs"] = self.logprobs
        if reply.thoughts and self.guide:
            choice["reasoning"] = reply.thoughts
            choice["reasoning_tokens"] = self.guide.thought_tokens
        if reply.calls:
            choice["tool_calls"] = reply.calls
        return choice

    def _take_forced(self) -> int:
        """As long as its mask allows only one token, that needs no logits. Returns their number.

        All other sequences wait meanwhile, so together these get the time of one slow token.
        """
        width = self.task.forcing_width
        if not (self.guide and width) or self.logprobs is not None or self.host_seconds:
            return 0
        count, until = 0, perf_counter() + _SLOW_SECONDS
        while not self.done and perf_counter() < until:
            if (token := only_token(self.allowed(width), width)) is None:
                break
            self._advance(token)
            self.decoding = False  # it has a chunk to compute, as of a prompt
            count += 1
        return count

    def _advance(self, token: int) -> None:
        self._masks.clear()
        if self._pushed < len(self.tokens):
            self.reply.push_quiet(self.tokens[self._pushed :])
        self.tokens.append(token)
        self.wanted += 1
        self._pushed = len(self.tokens)
        if self.penalties:
            self.penalties.count(token)
        if self.bans:
            self.bans.count(token)
        reply, guide, ends = self.reply, self.guide, token in self.end_tokens
        if guide is None or guide.accept(token):
            reply.push(token, ends=ends)
        ends = ends or (guide is not None and guide.complete)
        final = ends or self.wanted > self.ends_at
        if self._loop and self._pushed >= self._loop.due:
            if self._loop.found(self.tokens):
                final, self.reason = True, "repetition"
            self.quiet_until = self._next_look()
        if not (final or reply.eager):
            return
        reply.read(final=final, may_stop=self.position > self.request.min_tokens)
        if guide:
            guide.follow(thinking=reply.thinking, answering=reply.answering)
            if guide.strict:
                guide.strict.follow(reply.span, reply.calls)
            ends = ends or guide.complete
        if ends or reply.ended:
            self.done, self.reason = True, "tool_calls" if reply.calls else "stop"
        else:
            self.done = final
        if guide and guide.complete and not self.request.labels:
            check_unique_items(self.request, reply.text, reply.calls)

    def _took(self, seconds: float) -> None:
        expected = max(seconds, self.host_seconds / 2)
        self.host_seconds = expected if expected > _SLOW_SECONDS else 0.0

    def _next_look(self) -> int:
        if self.adjusted or self.reply.eager:
            return 0
        return min(self.ends_at, self._loop.due - 2) if self._loop else self.ends_at

    def _piece(self) -> Piece | None:
        reply, start, logprobs = self.reply, self._streamed, self.logprobs
        said, thought, called = self._told
        text, thoughts, calls = reply.text[said:], reply.thoughts[thought:], reply.calls[called:]
        # A last piece with nothing new still carries the last tokens' logprobs.
        if not (text or thoughts or calls or (self.done and logprobs and start < len(self.tokens))):
            return None
        self._streamed = len(self.tokens)
        self._told = said + len(text), thought + len(thoughts), called + len(calls)
        if logprobs is not None:
            logprobs = logprobs[start - self.head_length :]
        return Piece(text, self.index, self.tokens[start:], logprobs, thoughts, calls)
