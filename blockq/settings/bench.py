"""Settings of the benchmark."""

from blockq.settings.declare import Settings, setting


class BenchSettings(Settings):
    requests: int | None = setting(None, "rows of each workload; by default all", minimum=1)
    prompt_tokens: int | None = setting(None, "time seeded prompts of this length", minimum=1)
    output_tokens: int = setting(32, "length of each output, with --prompt-tokens", minimum=1)
    workload_seed: int = setting(0, "seed of made-up prompts and of arrival times")
    rate: float | None = setting(
        None, "requests a second, as Poisson arrivals; by default all come at once", minimum=0.001
    )
    rounds: int = setting(1, "turns that each engine gets; the median one counts", minimum=1)
    report_dir: str = setting("blockq-bench", "folder for the JSON and the plots")
    peers: str = setting(
        "", "engines to compare with: vllm, openvino, llama, ik, pace, padded, continuous"
    )
    peer_options: str = setting("{}", "JSON that gives each peer's name its own options")
    vllm_python: str | None = setting(None, "Python of an environment with vLLM; adds that peer")
    openvino_python: str | None = setting(
        None, "Python of an environment with OpenVINO GenAI; adds that peer"
    )
    openvino_model: str | None = setting(None, "the model as a folder exported for OpenVINO")
    llama_server: str | None = setting(None, "a `llama-server` program; adds that peer")
    ik_server: str | None = setting(None, "the `llama-server` of ik_llama.cpp; adds that peer")
    gguf: str | None = setting(None, "the model as a GGUF file, for those servers")
    pace_python: str | None = setting(
        None, "Python of an environment with amd-pace; adds that peer"
    )
    drivers: str | None = setting(None, "the folder benchmarks/peers of blockq's source")
