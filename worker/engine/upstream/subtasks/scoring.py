"""Log-probabilities of given tokens: a prompt's own, or each label's after it."""

import math
import re
from contextlib import suppress

from blockq.protocol.errors import Code, bad_field
from blockq.protocol.images import has_images
from blockq.protocol.result import Choice, PromptLogprob
from blockq.worker.engine.contract import Task, check_prompt_logprobs
from blockq.worker.engine.labels import ends_label, scores_to_the_end
from blockq.worker.engine.text.parsing.thoughts import SWITCHES, THINK
from blockq.worker.engine.upstream.bodies import prompt_body, routing
from blockq.worker.engine.upstream.dialects import Body
from blockq.worker.engine.upstream.errors import UpstreamError
from blockq.worker.engine.upstream.replies import Completion, ScoredToken
from blockq.worker.engine.upstream.server import UpstreamServer
from blockq.worker.engine.upstream.subtasks.base import Subtask
from blockq.worker.engine.upstream.subtasks.generation import CHARACTERS_PER_TOKEN
from blockq.worker.engine.upstream.subtasks.thoughts import ends_in_thoughts

_ALL_TOKENS = 1 << 20
_CERTAIN = 1000  # a bias that no model overcomes
_MOST_ALTERNATIVES = {"openai": 5}
_USUAL_ALTERNATIVES = 20  # the most that vLLM gives by default
# Servers do not tell which tokens end an answer, but their names do.
_END_TOKEN = re.compile(r"</s>|<turn\|>|<\W?(end|eo[smt]|im_end|return)[^<>]*>", re.IGNORECASE)


class _Scoring(Subtask):
    _field: str  # of the request, that asks for the scores

    def _prompt_body(self) -> Body:
        if self._server.dialect.name == "ollama":
            raise self._server.dialect.lacks(self._field)
        return prompt_body(self._server.dialect, self.task)

    async def _one_token(self, body: Body) -> Completion:
        route = routing(self._server.dialect, self.task.request)
        return await self._server.whole({"max_tokens": 1, "temperature": 0} | route | body)

    async def _prompt(self, body: Body) -> list[int] | str:
        """As ids, if the server tells them."""
        if "messages" in body:
            if has_images(body["messages"]):  # scores are asked for by ids, which hold no image
                problem = "cannot be combined with images behind --upstream"
                raise bad_field(self._field, problem, Code.UNSUPPORTED)
            if ids := await self._server.tokenize_chat(body):
                return ids
            raise self._server.dialect.lacks(self._field, "with 'messages' ")
        prompt: list[int] | str = body["prompt"]
        return (isinstance(prompt, str) and await self._server.tokenize(prompt, True)) or prompt

    async def _end(self, said: list[int] | str, rests: list[str]) -> float:
        """The log-probability that the answer ends after `said`, from the likeliest next tokens."""
        count = _MOST_ALTERNATIVES.get(self._server.dialect.name, _USUAL_ALTERNATIVES)
        with suppress(LookupError, ValueError):
            tokens = await self._likeliest(said, count)
            scores = [
                token.alternative()["logprob"] for token in tokens if _ends_answer(token, rests)
            ]
            if not scores:  # no end is likelier than the last of these
                return min(token.alternative()["logprob"] for token in tokens)
            best = max(scores)
            return best + math.log(sum(math.exp(score - best) for score in scores))
        problem = "needs the likeliest tokens after each label, and the upstream server gives none"
        raise bad_field(self._field, problem, Code.UNSUPPORTED)

    async def _score(
        self, prompt: list[int] | str, tokens: list[ScoredToken], top: int = 0
    ) -> None:
        """Add to `tokens` those of `prompt` that it has no entry for yet."""
        if self._server.dialect.name != "llamacpp" or isinstance(prompt, str):
            tokens += (await self._echo(prompt, top))[len(tokens) :]
            return
        if not tokens:
            tokens.append(ScoredToken(await self._server.detokenize(prompt[:1]), prompt[0]))
        for at in range(len(tokens), len(prompt)):
            tokens.append(await self._next(prompt[:at], prompt[at], top))

    async def _echo(self, prompt: list[int] | str, top: int) -> list[ScoredToken]:
        body = {"prompt": prompt, "echo": True, "logprobs": max(top, 1)}
        reply = await self._one_token(body)
        tokens = reply.choices[0].tokens if reply.choices else []
        count = (reply.usage and reply.usage.prompt_tokens) or len(tokens) - 1
        count = len(prompt) if isinstance(prompt, list) else count
        if len(tokens) < max(count, 1) or tokens[0].logprob is not None:
            problem = "needs the prompt's log-probabilities, and the upstream server gives none"
            raise bad_field(self._field, problem, Code.UNSUPPORTED)
        for token, id in zip(tokens, prompt if isinstance(prompt, list) else (), strict=False):
            token.id = id
        return tokens[:count]

    async def _next(self, before: list[int], target: int, top: int) -> ScoredToken:
        """llama.cpp scores no prompt, but it does score a token that it is made to say."""
        with suppress(LookupError):
            try:
                return await self._forced(before, target, top)
            except UpstreamError as error:
                if error.status != 500 or error.exceeds_context:
                    raise
        # It has no entry for a part of a character, other than as an alternative.
        with suppress(LookupError):
            others = await self._likeliest(before, _ALL_TOKENS)
            found = {other.id: other for other in others}[target]
            return ScoredToken(found.token, target, found.logprob, others[:top], found.bytes)
        raise bad_field(self._field, f"holds token {target}, which the upstream server can't score")

    async def _likeliest(self, before: list[int] | str, count: int) -> list[ScoredToken]:
        if self._server.dialect.name == "llamacpp" and isinstance(before, list):
            harmless = (await self._server.tokenize("a") or [0])[-1]
            return (await self._forced(before, harmless, count)).top_logprobs or []
        reply = await self._one_token({"prompt": before, "logprobs": count})
        return (reply.choices or [])[0].tokens[0].top_logprobs or []

    async def _forced(self, before: list[int], target: int, top: int) -> ScoredToken:
        body = {"prompt": before, "logit_bias": {str(target): _CERTAIN}, "logprobs": max(top, 1)}
        reply = await self._one_token(body)
        return {token.id: token for token in (reply.choices or [])[0].tokens}[target]


class PromptScoring(_Scoring):
    _field = "prompt_logprobs"

    def __init__(self, server: UpstreamServer, task: Task) -> None:
        super().__init__(server, task)
        self._tokens: list[ScoredToken] = []  # kept from try to try

    async def _work(self) -> None:
        prompt = await self._prompt(self._prompt_body())
        count = self.task.request.prompt_logprobs or 0
        known = len(prompt) if isinstance(prompt, list) else len(prompt) // CHARACTERS_PER_TOKEN
        check_prompt_logprobs(known, count)
        await self._score(prompt, self._tokens, count)
        first, *rest = self._tokens
        entries: list[PromptLogprob] = [{**first.alternative(), "logprob": None, "top": []}]
        entries += [{**token.with_top(count)} for token in rest]
        self.prompt_logprobs, self.prompt_tokens = entries, len(entries)


class LabelScoring(_Scoring):
    _field = "labels"

    def __init__(self, server: UpstreamServer, task: Task) -> None:
        super().__init__(server, task)
        self._found: dict[str, tuple[float, int]] = {}  # each label's score and length

    async def _work(self) -> None:
        server, request, body = self._server, self.task.request, self._prompt_body()
        if request.reasoning_effort not in (None, "none") or request.max_reasoning_tokens:
            problem = "cannot follow thoughts behind --upstream; leave thinking off"
            raise bad_field("labels", problem, Code.UNSUPPORTED)
        if "messages" in body:
            variables = body.get("chat_template_kwargs", {})
            body["chat_template_kwargs"] = dict.fromkeys(SWITCHES, False) | variables
        prompt, labels = await self._prompt(body), request.labels or []
        alone: list[ScoredToken] = []
        encoded: dict[str, list[int]] = {}
        if isinstance(prompt, str):
            await self._score(prompt, alone)
        else:
            encoded = {label: await server.tokenize(label) or [] for label in labels}
            if not all(encoded.values()):
                raise server.dialect.lacks("labels", "with 'prompt_token_ids' ")
            # Some templates open thoughts whatever they are told, and no label belongs there.
            if "messages" in body and ends_in_thoughts(await server.detokenize(prompt[-8:])):
                prompt += await server.tokenize(f"\n{THINK.close}\n\n") or []
        self.prompt_tokens = len(alone or prompt)
        whole = scores_to_the_end(request, list(encoded.values()))
        for label in labels:
            if label in self._found:
                continue
            said: list[int] | str
            if isinstance(prompt, str):
                score, count = await self._by_text(said := prompt + label, alone)
            else:
                score, count = await self._by_ids(said := prompt + encoded[label], prompt)
            if whole:
                rests = [other.removeprefix(label) for other in labels if other.startswith(label)]
                score += await self._end(said, rests)
            self._found[label] = score, count
        scores = {label: score for label, (score, _) in self._found.items()}
        best = max(scores, key=scores.__getitem__)
        self.scores = scores if request.scores else None
        count = self._found[best][1]
        self.choice = Choice(index=0, text=best, finish_reason="stop", completion_tokens=count)

    async def _by_ids(self, ids: list[int], prompt: list[int]) -> tuple[float, int]:
        tokens = [ScoredToken()] * len(prompt)
        await self._score(ids, tokens)
        return _sum(tokens[len(prompt) :]), len(ids) - len(prompt)

    async def _by_text(self, text: str, alone: list[ScoredToken]) -> tuple[float, int]:
        """The label may merge with the prompt's last tokens, which then count as well."""
        tokens: list[ScoredToken] = []
        await self._score(text, tokens)
        shared = 1
        while shared < min(len(alone), len(tokens)) and alone[shared].token == tokens[shared].token:
            shared += 1
        return _sum(tokens[shared:]) - _sum(alone[shared:]), len(tokens) - shared


def _sum(tokens: list[ScoredToken]) -> float:
    return sum(token.score for token in tokens)


def _ends_answer(token: ScoredToken, rests: list[str]) -> bool:
    """`rests` lead on to other labels: the point after "3" is no end where "3.5" is one too."""
    # llama.cpp names no end token, and gives the bytes of a part of a character.
    if not token.token:
        return token.bytes == []
    if any(rest.startswith(token.token) for rest in rests):
        return False
    return ends_label(token.token) or bool(_END_TOKEN.fullmatch(token.token))
