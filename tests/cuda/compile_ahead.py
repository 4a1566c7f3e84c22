"""Compiles what the launchers launch, with no GPU: `python -m tests.cuda.compile_ahead 80 90`."""

import sys
from functools import partialmethod

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from blockq.worker.kernels.cuda import delta, encoder, experts, layers, quantized, sampling
from blockq.worker.kernels.cuda.attention import AttentionWork, PagedAttention
from blockq.worker.kernels.cuda.matrix import QuantizedMatrix
from blockq.worker.kernels.reference import AttentionOptions

SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89, the least among the GPUs with bfloat16
TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


def compile_launch(kernel, capability, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    signature, aligned = {}, {}
    for at, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name], number = "*" + TYPES[value.dtype], value.data_ptr()
        else:
            signature[name], number = ("i32", value) if isinstance(value, int) else ("fp32", 1)
        if number % 16 == 0:  # as at run time, where it decides how loads are made
            aligned[at,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature | dict.fromkeys(keywords, "constexpr"), keywords, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    shared = compiled.metadata.shared
    print(capability, kernel.__name__, shared, "bytes shared", keywords)
    assert compiled.asm["cubin"] and shared <= SHARED_MEMORY


def launch_layer(heads, kv_heads, size, dtype, kv_dtype, unusual):
    def tensor(*shape):
        return torch.zeros(shape, dtype=dtype)

    numbers, pages = torch.zeros(12, dtype=torch.int32), tensor(1, 16, kv_heads, size).to(kv_dtype)
    hidden, fresh = tensor(1, heads * size), tensor(1, kv_heads, size)
    weight = hidden[0].float()
    bias, change = (weight, None) if unusual else (None, hidden)
    layers.add_norm(hidden, change, weight, 1e-5, bias, centered=unusual)
    layers.gate(hidden, *(("clamped", 1.7, 7.0) if unusual else ("gelu_tanh",)))
    layers.write(fresh, fresh, pages, pages, numbers)
    qkv, turns = tensor(1, 2 * (heads + kv_heads) * size), torch.zeros(1, size // (1 + unusual))
    norms = layers.HeadNorms(1e-5, *[weight] * 3 * unusual)
    query, _ = layers.rotate_write(qkv, heads, turns, norms, [pages] * 2, numbers, gated=unusual)
    options = AttentionOptions(0.1, 4096, 50.0, tensor(heads)) if unusual else AttentionOptions(0.1)
    attention = PagedAttention(heads, kv_heads, size, dtype, processors=132)
    work, output = AttentionWork(*[numbers] * len(AttentionWork._fields)), torch.empty_like(query)
    if not unusual:
        attention.prefill(query, [pages, pages], work, options, output)
    attention.decode(
        query, [pages, pages], work._replace(own=numbers[:0]) if unusual else work, options, output
    )


def launch_experts_and_states():
    rows, product = torch.zeros(2, 128, 2048, dtype=torch.bfloat16)
    by_expert, scales = experts.sort_choices(torch.zeros(128), 4), torch.zeros(1, 16)
    experts.multiply(rows[:16], experts.Matrices(rows[None], rows), by_expert, product)
    codes = QuantizedMatrix(2048, 128, torch.zeros(1, 1024, dtype=torch.uint8), scales, scales)
    experts.multiply(rows, experts.Matrices(codes, None, by_expert.bounds), by_expert, product)
    runs, states = torch.zeros(4, dtype=torch.int32), torch.zeros(1, 4, 128, 128)
    qkv = delta.convolve(rows, torch.zeros(1024, 4), states, runs)
    delta.delta_rule(qkv, rows, scales, scales, states, runs)


def launch_the_rest(has_fp8):
    layers.copy_pages(torch.zeros(2, 1, 16, 8, 128), torch.zeros(2, dtype=torch.int32))
    sampling.draw(torch.zeros(1, 151936), torch.zeros(1, 5, dtype=torch.int64), 256)
    rows, scales = torch.zeros(65, 4096, dtype=torch.bfloat16), torch.zeros(32, 32)
    codes = torch.zeros(32, 4096, dtype=torch.uint8)
    quantized.in_triton(rows[:1], QuantizedMatrix(4096, 128, codes[:, :2048], scales, scales))
    quantized.in_triton(rows, QuantizedMatrix(4096, 128, codes, scales))
    heads, bounds = torch.zeros(1, 2, 128, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    encoder.attend_packed(heads, heads, heads, bounds, 1, True, 64, torch.zeros(2, 3))
    if has_fp8:
        quantized.round_rows(rows)


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        JITFunction.run = partialmethod(compile_launch, capability)
        has_fp8 = capability >= 89
        launch_layer(32, 8, 128, torch.bfloat16, torch.bfloat16, unusual=False)
        kv_dtype = torch.float8_e4m3fn if has_fp8 else torch.float16
        launch_layer(16, 8, 256, torch.float16, kv_dtype, unusual=True)
        launch_layer(8, 2, 512, torch.bfloat16, torch.bfloat16, unusual=False)
        launch_experts_and_states()
        launch_the_rest(has_fp8)
