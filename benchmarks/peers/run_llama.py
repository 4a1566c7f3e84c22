"""The `llama-server` of llama.cpp or of ik_llama.cpp, on a GGUF file of the same weights."""

import subprocess

from exchange import held_to, one_of, serve
from served import Served


class Llama(Served):
    HEALTH = "/health"

    def __init__(self, config):
        slots = config["options"].get("slots", 4)
        super().__init__(calls=2 * slots)
        self._config = config
        self._arguments = [
            *("--threads", str(config["threads"]), "--parallel", str(slots)),
            *("--ctx-size", str(slots * (config["longest"] + 256))),
            *config["options"].get("arguments", []),
        ]
        version = subprocess.run([config["server"], "--version"], capture_output=True, text=True)
        lines = (version.stdout + version.stderr).splitlines()
        self._version = next((line for line in lines if "version" in line), "unknown")

    def describe(self):
        versions = {"llama-server": self._version.removeprefix("version: ")}
        return {"versions": versions, "settings": {"arguments": " ".join(self._arguments)}}

    def command(self, port):
        program = [self._config["server"], "--model", self._config["gguf"], *self._arguments]
        return [*program, "--host", "127.0.0.1", "--port", str(port)]

    def complete(self, row, now):
        body = {
            "prompt": row["tokens"],
            "n_predict": row["max_tokens"],
            "ignore_eos": row["ignore_eos"],
            "temperature": 0,
            "cache_prompt": True,
        }
        labels, schema = held_to(row)
        if labels or schema:
            body |= {"grammar": one_of(labels)} if labels else {"json_schema": schema}
        timings = self.http.post("/completion", json=body).raise_for_status().json()["timings"]
        last = now()
        return last - timings["predicted_ms"] / 1000, last, timings["predicted_n"]


if __name__ == "__main__":
    serve(Llama)
