"""All that can be done for a task, or refused, before its first step."""

import dataclasses
import math
from typing import Any, Protocol

from blockq.protocol.errors import Code, bad_field
from blockq.protocol.images import has_images
from blockq.protocol.request import Request
from blockq.worker.engine.contract import Task, check_copies, check_prompt_logprobs, refuse
from blockq.worker.engine.images.support import NoImages
from blockq.worker.engine.local.label_search import Forking, LabelSearch
from blockq.worker.engine.local.labels import LabelEncoder
from blockq.worker.engine.local.prompt_scores import PromptScores
from blockq.worker.engine.local.sequences import LocalTask, ScoredPrompt
from blockq.worker.engine.local.variant import Variant
from blockq.worker.engine.sampling.draw import Sampling
from blockq.worker.engine.sampling.guide import GuideRules, ThoughtTokens
from blockq.worker.engine.sampling.shipped import BanRules, check_shipped, min_tokens_of, stops_of
from blockq.worker.engine.schemas.grammar import GrammarCompiler
from blockq.worker.engine.schemas.strict_calls import strict_rules
from blockq.worker.engine.text.chat import Thoughts
from blockq.worker.engine.text.detokenizer import Vocabulary
from blockq.worker.engine.text.encoder import Prompt, PromptEncoder
from blockq.worker.engine.text.parsing.formats import PLAIN_JSON, CallFormat
from blockq.worker.engine.text.reply import ReplyRules
from blockq.worker.engine.text.stops import Stops
from blockq.worker.engine.work import checkpoint
from blockq.worker.model.load import LoadedModel
from blockq.worker.scheduling.memory.namespace import SHARED

_NO_IMAGES = NoImages()


class SeesImages(Protocol):
    def encode(self, task: Task, text: PromptEncoder) -> Prompt:
        """For a request with images. Raises InvalidRequest."""


class Preparer:
    def __init__(
        self,
        loaded: LoadedModel,
        context: int,
        limit: str | None = None,
        images: SeesImages = _NO_IMAGES,
    ) -> None:
        """A sequence may have `context` tokens; `limit` says why, unless the model is why."""
        tokenizer, config = loaded.tokenizer, loaded.config
        size = config.get_text_config(decoder=True).vocab_size
        self._generation = loaded.generation_config
        check_shipped(self._generation)
        self._context, self._size = context, size
        self._start = _decoder_start(loaded) if config.is_encoder_decoder else None
        limit = limit or f"the model's context of {context}"
        longest, offload = context - (not self._start), loaded.device.type == "cuda"
        self.encoder = PromptEncoder(tokenizer, size, longest, limit, offload)
        self._images = images
        self._adapters = {
            name: (number, SHARED.marked(0, "adapter", adapter.digest))
            for number, (name, adapter) in enumerate(loaded.adapters.items(), 1)
        }
        self.vocabulary = Vocabulary(tokenizer)
        turn_ends = _ids(tokenizer.eos_token_id)
        self._ends = _ids(_setting(loaded, "eos_token_id")) or turn_ends
        # Some configs lack the token with which their own chat template ends a turn.
        self._chat_ends = self._ends | turn_ends
        self._bans = BanRules.of(self._generation, size, self._ends)
        self._grammars = GrammarCompiler(tokenizer, size, self._chat_ends)
        self._labels = LabelEncoder(self.encoder, self.vocabulary, size, self._chat_ends)

    def prepare(
        self, task: Task, forking: Forking = Forking.ANYWHERE, *, takes_chunks: bool = False
    ) -> LocalTask:
        request = task.request
        if has_images(request.messages):
            prompt = self._images.encode(task, self.encoder)
        else:
            prompt = self.encoder.encode(task)
        if request.logit_bias and (token := max(map(int, request.logit_bias))) >= self._size:
            problem = f"holds token {token}, outside the model's vocabulary of {self._size}"
            raise bad_field("logit_bias", problem, Code.INVALID_TOKEN)
        head = self._start or prompt.tokens
        check_copies(request, len(head))
        max_tokens = min(request.output_limit, self._context - len(head))
        adapter, namespace = self._adapters.get(request.model, (0, SHARED))
        if request.cache_salt is not None:
            namespace = namespace.marked(prompt.named, "salt", request.cache_salt)
        for position, digest in prompt.images:
            namespace = namespace.marked(position, "image", digest)
        sampling, ends = Sampling.of(request, self._generation), self._end_tokens(request)
        local = LocalTask(task.key, request, prompt, namespace, sampling, ends, max_tokens, adapter)
        local.forcing_width = self._size if takes_chunks else 0
        if request.prompt_logprobs is not None:
            self._add_reading(local, request.prompt_logprobs)
        if request.labels:
            self._add_labels(local, head, forking)
            local.label_streamed = any(piece.text for piece in task.published.values())
        else:
            self._add_variants(local, head, self._thought_tokens(request, prompt.thoughts))
        for variant in local.variants:
            if variant.index in task.published:
                piece = variant.resume(task.published[variant.index])
                local.owed += [piece] if piece else []
        # Several could then not start from the same row of logits.
        if len(local.sequences) == len(local.variants) == 1:
            piece = local.variants[0].open()
            local.owed += [piece] if piece else []
        local.unfinished = sum(not sequence.done for sequence in local.sequences)
        if local.awaits_labels and not local.unfinished:
            local.start_labels()
        return local

    def close(self) -> None:
        self._grammars.close()
        self.encoder.close()

    def _end_tokens(self, request: Request) -> frozenset[int]:
        if _has_grammar(request):
            return self._chat_ends  # the grammar allows them only after a whole value
        if request.ignore_eos:
            return frozenset()
        return self._chat_ends if request.messages else self._ends

    def _add_reading(self, task: LocalTask, alternatives: int) -> None:
        if self._start:
            reason = "needs a model that predicts its prompt, which an encoder-decoder does not"
            refuse(task.request, ["prompt_logprobs"], reason)
        tokens = task.prompt.tokens
        check_prompt_logprobs(len(tokens), alternatives)
        task.prompt_scores = PromptScores(tokens, min(alternatives, self._size))
        if len(tokens) > 1:
            task.scored = ScoredPrompt(task, task.prompt_scores)

    def _add_labels(self, task: LocalTask, head: list[int], forking: Forking) -> None:
        request = task.request
        thoughts = self._thought_tokens(request, task.prompt.thoughts)
        before = len(head) + (thoughts.overhead if thoughts else 0)
        labels = self._labels.encode(request, before)
        task.search = LabelSearch(labels, forking, scores_all=request.scores)
        if not thoughts:
            task.search.begin(task, head)
            return
        longest = max(len(label.path) for label in labels)
        budget = int(min(thoughts.budget, request.output_limit, self._context - before - longest))
        task.max_tokens = budget + thoughts.overhead
        self._add_variants(task, head, dataclasses.replace(thoughts, budget=budget))

    def _add_variants(
        self, task: LocalTask, head: list[int], thoughts: ThoughtTokens | None
    ) -> None:
        request, labelled = task.request, task.search is not None
        grammar = self._grammars.compile(request) if _has_grammar(request) else None
        min_tokens, stops, guide = request.min_tokens, request.stop, None
        if not (grammar or labelled or request.ignore_eos):  # the model decides where it ends
            min_tokens = min_tokens or min_tokens_of(self._generation, len(head))
            stops = [*stops, *stops_of(self._generation)]
        format, strict = None if labelled else self._call_format(request), None
        if format and request.callable_tools and not grammar:
            strict = strict_rules(request, format.heads, self._grammars, self.vocabulary)
        if grammar or thoughts or min_tokens or strict:
            ends = sorted(task.end_tokens)
            guide = GuideRules(ends, min_tokens, grammar, thoughts, labelled, strict)
        opens = bool(self._start or grammar or request.messages)
        reply = ReplyRules(
            self.vocabulary,
            continues=request.continue_final_message or not opens,
            stops=Stops(stops, self.vocabulary.special_by_name) if stops else None,
            thoughts=task.prompt.thoughts,
            format=format,
            constrained=labelled or grammar is not None,
        )
        bans = None if grammar else self._bans  # JSON must repeat itself
        for index in range(request.n):
            checkpoint()
            task.variants.append(Variant(task, head, index, reply, guide, bans))

    def _call_format(self, request: Request) -> CallFormat | None:
        if _has_grammar(request):
            return PLAIN_JSON if request.callable_tools else None
        if request.callable_tools:
            return self.encoder.chat.format
        return self.encoder.chat.framing if request.messages else None

    def _thought_tokens(self, request: Request, thoughts: Thoughts | None) -> ThoughtTokens | None:
        if thoughts is None:
            return None
        # Not every template has a switch, so "none" also ends thoughts as soon as they begin.
        budget = 0 if request.reasoning_effort == "none" else request.max_reasoning_tokens
        marks, encode = thoughts.marks, self.encoder.encode_text
        closing = encode(marks.close)
        gap = encode(marks.close + thoughts.gap)
        gap = gap[len(closing) :] if gap[: len(closing)] == closing else encode(thoughts.gap)
        return ThoughtTokens(
            encode(marks.open), closing, gap, math.inf if budget is None else budget
        )


def _has_grammar(request: Request) -> bool:
    return request.must_call or request.json_schema is not None


def _setting(loaded: LoadedModel, name: str) -> Any:
    value = getattr(loaded.generation_config, name, None)
    return getattr(loaded.config, name, None) if value is None else value


def _ids(given: int | list[int] | None) -> frozenset[int]:
    return frozenset([given] if isinstance(given, int) else given or ())


def _decoder_start(loaded: LoadedModel) -> list[int]:
    start, forced = (
        _setting(loaded, f"{name}_token_id") for name in ("decoder_start", "forced_bos")
    )
    start = _setting(loaded, "bos_token_id") if start is None else start
    return [start] if forced is None else [start, forced]
