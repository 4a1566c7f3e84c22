"""The chat template of an embedder or a reranker, filled as sentence-transformers fills it.

It gets texts and no conversation, and must write what that library writes. So it follows that
library's rules, and not the probes of engine/text/template.py.
"""

from collections.abc import Sequence
from typing import Any

from blockq.worker.model.source.hub import ModelFiles
from blockq.worker.model.source.sentence_transformers.inputs import Inputs, Json
from blockq.worker.model.stock import private

_ROLES = {1: ("user",), 2: ("query", "document")}
# Where the files name no format, these are the signs of a template that wants lists of parts.
_READS_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_ALWAYS_FLAT = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


class TextTemplate:
    def __init__(
        self, files: ModelFiles, folder: str, inputs: Inputs, tokenizer: Any, model_type: str
    ) -> None:
        self._tokenizer = tokenizer
        self.keeps_ending, self._options = inputs.keeps_ending, dict(inputs.template_options)
        # A model that also sees or hears is given its texts by a processor, with rules of its own.
        self._processed = private.has_processor(model_type)
        older = files.read(folder, "chat_template.json") if self._processed else {}
        if not (older or tokenizer.chat_template):
            raise ValueError("its modality_config asks for a chat template, and it has none")
        named = self._options.pop("chat_template", None) or older.get("chat_template")
        self.source: str = tokenizer.get_chat_template(named)
        self._flat = inputs.message_format == "flat"
        if inputs.message_format in ("auto", None):
            parts = isinstance(tokenizer.chat_template, dict)
            parts |= any(sign in self.source for sign in _READS_PARTS)
            self._flat = model_type in _ALWAYS_FLAT or not parts

    def render(self, texts: Sequence[str], prompt: str = "", task: str | None = None) -> str:
        turns = [("system", prompt)] * bool(prompt)
        turns += zip(_ROLES[len(texts)], texts, strict=True)
        messages = [
            {"role": role, "content": text if self._flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        options: Json = ({"task": task} if task else {}) | self._options
        text: str = self._tokenizer.apply_chat_template(
            messages, chat_template=self.source, tokenize=False, **options
        )
        return text

    def wants_special_tokens(self, rendered: str) -> bool:
        start = self._tokenizer.bos_token
        return self._processed and not (start and rendered.startswith(start))

    def fault(self, count: int, prompts: Sequence[str]) -> str | None:
        """Why it cannot be used for one text, or for a pair."""
        texts = [f"text-of-the-{role}" for role in _ROLES[count]]
        for prompt in prompts:
            try:
                rendered = self.render(texts, prompt).lower()
            except Exception as error:  # a template may raise any
                return f"its chat template fails: {error}"
            for role, text in zip(_ROLES[count], texts, strict=True):
                if text not in rendered:
                    return f"its chat template leaves out the text of a {role!r} message"
        return None
