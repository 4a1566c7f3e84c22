"""Compiles what the launchers launch, with no GPU: `python -m tests.cuda.compile_ahead 80 90`.

`--sizes` takes every kind of tile, and stops each once its shared memory is known.
"""

import argparse
import itertools
from functools import partialmethod

import torch
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import JITFunction

from blockq.worker.kernels.cuda import delta, encoder, experts, layers, quantized, sampling, tiles
from blockq.worker.kernels.cuda.attention import AttentionWork, PagedAttention
from blockq.worker.kernels.cuda.matrix import QuantizedMatrix
from blockq.worker.kernels.reference import AttentionOptions

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for one program
# The query heads for a head of KV, by the size of a head: the most that published models have.
GROUPS = {64: 71, 128: 48, 256: 16, 512: 16}
CPU = torch.device("cpu")
TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_compiled = set()


def whole(source, target, options):
    compiled = triton.compile(source, target, options)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


def up_to_memory(source, target, options):
    """The first passes of `triton.compile`, which take a tenth of its time."""
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    means = backend.get_codegen_implementation(options), backend.get_module_map()
    module = source.make_ir(target, options, *means, context)
    for stage in (backend.make_ttir, backend.make_ttgir):
        module = stage(module, {}, options, target.arch)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, 87)  # of PTX
    manager.run(module, "sizes")
    return module.get_int_attr("ttg.shared")


def compile_launch(kernel, compile_to, capability, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    signature, aligned = {}, {}
    # It is specialized as at run time, where that decides how loads are made.
    for at, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        name = parameter.name
        if isinstance(value, torch.Tensor):
            signature[name], number = "*" + TYPES[value.dtype], value.data_ptr()
        elif isinstance(value, float) or parameter.do_not_specialize:
            signature[name], number = "fp32" if isinstance(value, float) else "i32", 1
        elif value == 1:
            signature[name], number, keywords[name] = "constexpr", 1, 1
        else:
            signature[name], number = "i32", value
        if number % 16 == 0:
            aligned[at,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature | dict.fromkeys(keywords, "constexpr"), keywords, aligned)
    if (launch := (compile_to, capability, source.hash(), str(options))) in _compiled:
        return
    _compiled.add(launch)
    shared = compile_to(source, GPUTarget("cuda", capability, 32), options)
    print(capability, kernel.__name__, shared, "bytes shared", keywords)
    assert shared <= SHARED_KIB[capability] * 1024, f"{kernel.__name__} takes {shared} bytes"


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
    attention = PagedAttention(heads, kv_heads, size, dtype, CPU)
    work, output = AttentionWork(*[numbers] * len(AttentionWork._fields)), torch.empty_like(query)
    if not unusual:
        attention.prefill(query, [pages, pages], work, options, output)
    attention.decode(
        query, [pages, pages], work._replace(own=numbers[:0]) if unusual else work, options, output
    )


def launch_experts_and_states(dtype):
    rows, product = torch.zeros(2, 128, 2048, dtype=dtype)
    by_expert, scales = experts.sort_choices(torch.zeros(128), 4), torch.zeros(1, 16)
    experts.multiply(rows[:16], experts.Matrices(rows[None], rows), by_expert, product)
    codes = QuantizedMatrix(2048, 128, torch.zeros(1, 1024, dtype=torch.uint8), scales, scales)
    experts.multiply(rows, experts.Matrices(codes, None, by_expert.bounds), by_expert, product)
    runs, states = torch.zeros(4, dtype=torch.int32), torch.zeros(1, 4, 128, 128)
    qkv = delta.convolve(rows, torch.zeros(1024, 4), states, runs)
    delta.delta_rule(qkv, rows, scales, scales, states, runs)


def launch_the_rest(dtype, has_fp8):
    layers.copy_pages(torch.zeros(2, 1, 16, 8, 128), torch.zeros(2, dtype=torch.int32))
    sampling.draw(torch.zeros(1, 151936), torch.zeros(1, 5, dtype=torch.int64), 256)
    rows, scales = torch.zeros(65, 4096, dtype=dtype), torch.zeros(32, 32)
    codes = torch.zeros(32, 4096, dtype=torch.uint8)
    quantized.in_triton(rows[:1], QuantizedMatrix(4096, 128, codes[:, :2048], scales, scales))
    quantized.in_triton(rows, QuantizedMatrix(4096, 128, codes, scales))
    heads, bounds = torch.zeros(1, 2, 128, dtype=dtype), torch.zeros(2, dtype=torch.int32)
    encoder.attend_packed(heads, heads, heads, bounds, 1, True, 64, torch.zeros(2, 3))
    if has_fp8:
        quantized.round_rows(rows)


def launch_each_kernel(half, has_fp8):
    launch_layer(32, 8, 128, half, half, unusual=False)
    kv_dtype = torch.float8_e4m3fn if has_fp8 else torch.float16
    launch_layer(16, 8, 256, torch.float16, kv_dtype, unusual=True)
    launch_layer(8, 2, 512, half, half, unusual=False)
    launch_experts_and_states(half)
    launch_the_rest(half, has_fp8)


def launch_each_tile(half):
    """Only the kernels that multiply matrices take much shared memory."""
    numbers = torch.zeros(12, dtype=torch.int32)
    work = AttentionWork(*[numbers] * len(AttentionWork._fields))
    for dtype, (size, group) in itertools.product((half, torch.float32), GROUPS.items()):
        query, pages = torch.zeros(1, group, size, dtype=dtype), torch.zeros(1, 16, 1, size)
        attention = PagedAttention(group, 1, size, dtype, CPU)
        given = query, [pages.to(dtype)] * 2
        attention.prefill(*given, work, AttentionOptions(0.1), query)
        attention.decode(*given, work, AttentionOptions(0.1), query)
        encoder.attend_packed(query, query, query, numbers, 1, False, 0, None)
    for dtype in (half, torch.float32):
        rows, scales = torch.zeros(128, 256, dtype=dtype), torch.zeros(32, 2)
        codes = QuantizedMatrix(256, 128, torch.zeros(32, 256, dtype=torch.uint8), scales, scales)
        quantized.in_triton(rows[:64], codes)
        for weights in (rows[None], codes):
            by_expert = experts.sort_choices(torch.zeros(128), 2)
            experts.multiply(rows, experts.Matrices(weights), by_expert, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("whole", nargs="*", type=int, help=f"of {list(SHARED_KIB)}")
    parser.add_argument("--sizes", nargs="+", type=int, choices=SHARED_KIB, default=[])
    given = parser.parse_args()
    for compile_to, capabilities in ((whole, given.whole), (up_to_memory, given.sizes)):
        for capability in capabilities:
            JITFunction.run = partialmethod(compile_launch, compile_to, capability)
            tiles.capability = lambda _, own=capability: divmod(own, 10)
            half = torch.bfloat16 if capability >= 80 else torch.float16
            if compile_to is whole:
                launch_each_kernel(half, has_fp8=capability >= 89)
            else:
                launch_each_tile(half)


if __name__ == "__main__":
    main()
