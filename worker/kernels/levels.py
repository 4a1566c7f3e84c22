"""The instruction sets that the C kernels are built for. setup.py runs this file too."""

from functools import cache
from pathlib import Path

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# From the slowest to the fastest, with what each needs of the CPU as Linux names it.
LEVELS: dict[str, tuple[str, ...]] = {
    "portable": (),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
}


def compiler_flags(level: str) -> list[str]:
    # Contraction is off so that all copies of an expression round alike, whatever was inlined.
    common = ["-std=gnu11", "-O3", "-fopenmp", "-ffp-contract=off", "-fno-math-errno"]
    common.append("-Werror=implicit-function-declaration")  # or the library only fails to load
    features = [f"-m{feature.replace('_', '')}" for feature in LEVELS[level]]
    return [*common, *features, "-mprfchw"] if features else common


@cache
def cpu_flags() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return frozenset(next((line.split() for line in lines if line.startswith("flags")), ()))


def supported_levels() -> tuple[str, ...]:
    return tuple(level for level, needs in LEVELS.items() if cpu_flags().issuperset(needs))
