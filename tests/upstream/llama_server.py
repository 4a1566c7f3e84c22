"""A real llama-server on loopback, and a tiny random-weight model for it."""

import string
import subprocess

import gguf
import httpx
import numpy as np

from tests.support.programs import require
from tests.support.servers import eventually, free_port

_WIDTH, _HEADS = 64, 4
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_tiny_gguf(path):
    """One token for each printable character, which are all that the model likes to say."""
    letters = ["\u2581" if c == " " else c for c in string.printable[:95]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN] + [kind.CONTROL] * 2 + [kind.BYTE] * 256 + [kind.NORMAL] * len(letters)
    writer = gguf.GGUFWriter(path, "llama")
    numbers = {
        "context_length": 4096,
        "block_count": 1,
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "attention.head_count": _HEADS,
    }
    for name, number in numbers.items():
        writer.add_uint32(f"llama.{name}", number)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_TEMPLATE)

    random = np.random.default_rng(0)
    embedding, head = random.standard_normal((2, len(tokens), _WIDTH), np.float32)
    head[: -len(letters)] = 0
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        weight = random.standard_normal((_WIDTH, _WIDTH), np.float32) / 8
        writer.add_tensor(f"blk.0.{name}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaServer:
    def __init__(self, model):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [require("llama-server"), "--model", str(model), "--threads", "1"]
        self._command += ["--host", "127.0.0.1", "--port", str(port)]
        self._command += ["--parallel", "2", "--ctx-size", "8192"]
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, f"{self._command} has ended"
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False
