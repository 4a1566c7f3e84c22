"""What the user's --engine-args say, as far as blockq depends on it."""

import re
import shlex
from collections.abc import Sequence

from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
# By these the worker reaches the server and its models.
_RESERVED = (
    *("--uds", "--host", "--port", "--api-key", "--ssl-certfile", "--ssl-keyfile", "--headless"),
    *("--grpc", "--model", "--served-model-name", "--lora-modules"),
)
# With these, the same files give other answers.
_CHANGE_ANSWERS = re.compile(
    r"--(.*revision|tokenizer(-mode)?|quantization.*|(kv-cache-)?dtype|.*chat-template.*|config"
    r"|hf-.*(overrides|path)|.*generation-config|pooler-config|runner|convert|load-format"
    r"|logits-processors|.*-parser)(\..*)?"
)


class EngineArguments:
    """Raises SetupError."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.words = settings.engine_words
        self._values: dict[str, list[str]] = {}
        if self.words and not self.words[0].startswith("-"):
            raise SetupError(f"--engine-args must begin with a flag, not {self.words[0][:60]!r}")
        for word in self.words:
            if re.match(r"--?[a-zA-Z]", word):
                name, _, value = word.partition("=")
                name = _SHORT.get(name, name.replace("_", "-"))
                values = self._values[name] = [value] if value else []
            elif self._values:
                values.append(word)
        for name in filter(self._values.__contains__, _RESERVED):
            raise SetupError(f"--engine-args cannot hold {name}, which is the worker's to decide")

    def __contains__(self, flag: str) -> bool:
        """Also if it is there as its opposite."""
        name = flag.removeprefix("--").removeprefix("no-")
        return f"--{name}" in self._values or f"--no-{name}" in self._values

    def count(self, flag: str) -> int | None:
        if flag not in self._values:
            return None
        given = " ".join(self._values[flag])
        if not given.isdecimal() or not int(given):
            raise SetupError(f"--engine-args: {flag} must be a number from 1, not {given[:60]!r}")
        return int(given)

    @property
    def replicas(self) -> int:
        """Of the model, each with a batch of its own."""
        return self.count("--data-parallel-size") or 1

    def gpus_among(self, visible: Sequence[str]) -> int:
        """How many one worker takes. With none `visible`, vLLM may have other devices."""
        tensor = self.count("--tensor-parallel-size") or self._settings.tensor_parallel
        count = tensor * (self.count("--pipeline-parallel-size") or 1) * self.replicas
        count = max(count // (self.count("--nnodes") or 1), 1)
        if count > len(visible) > 0:
            found = f"only {len(visible)} can be used here"
            raise SetupError(f"a worker needs {count} GPUs (--tensor-parallel), but {found}")
        return count

    @property
    def changing_answers(self) -> list[str]:
        """The rest, such as limits on memory, may differ between workers, and on resuming."""
        names = sorted(filter(_CHANGE_ANSWERS.fullmatch, self._values))
        return [word for name in names for word in (name, *self._values[name])]

    def identity(self, of_files: str) -> str:
        words = self.changing_answers
        return f"{digest(shlex.join(words).encode())[:8]}-{of_files}" if words else of_files
