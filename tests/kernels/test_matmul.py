import ctypes

import pytest
import torch

from blockq.worker.kernels.packer import Packer

# rows, outputs, inputs
SHAPES = [(1, 1, 1), (2, 65, 3), (5, 259, 104), (7, 64, 64), (13, 130, 577), (31, 17, 200)]
SHAPES += [(1, 95, 70), (50, 33, 65), (4, 200, 129), (333, 70, 700), (30, 9, 9000), (0, 8, 8)]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_product_equals_the_reference(kernels, dtype):
    for rows, outputs, inputs in SHAPES:
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        weight = torch.randn(outputs, inputs).to(dtype)
        actual = Packer(kernels, torch.float32).pack([weight], bias).multiply(x)
        expected = x.to(kernels.operand).double() @ weight.to(kernels.operand).double().T + bias
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < 5e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_both_ways_of_widening_give_the_same_bits(kernels, dtype, monkeypatch, set_threads):
    set_threads(3)
    for rows, outputs, inputs in SHAPES:
        matrix = Packer(kernels, torch.float32).pack([torch.randn(outputs, inputs).to(dtype)])
        x, products = torch.randn(rows, inputs), []
        for keeps in (False, True):
            monkeypatch.setattr(kernels.keeps_widened, "value", keeps)
            products.append(matrix.multiply(x))
        assert torch.equal(*products)


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_size_of_the_cache_changes_no_bit(kernels, dtype, quantize, monkeypatch, set_threads):
    set_threads(2)
    x, weight = torch.randn(107, 1100), torch.randn(130, 1100).to(dtype)
    matrix = Packer(kernels, torch.float32).pack([weight], torch.randn(130), quantize=quantize)
    cache_bytes, products = ctypes.c_int.in_dll(kernels.library, "cache_bytes"), []
    monkeypatch.setattr(kernels.keeps_widened, "value", True)
    for size in (8 << 10, 50 << 10, 4 << 20):  # many slices, a few, and none
        monkeypatch.setattr(cache_bytes, "value", size)
        products.append(matrix.multiply(x))
        assert torch.equal(products[-1], products[0])
        assert torch.equal(matrix.multiply(x[:13]), products[0][:13])


def test_int8_product_is_close(kernels):
    for rows, outputs, inputs in SHAPES:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        actual = Packer(kernels, torch.float32).pack([weight], quantize="int8").multiply(x)
        assert relative_error(actual, x @ weight.T) < 0.02


def test_int8_keeps_small_activations_beside_an_outlier(kernels):
    x, weight = torch.randn(8, 256), torch.randn(100, 256)
    x[:, 7], weight[:, 7] = 100, 0
    actual = Packer(kernels, torch.float32).pack([weight], quantize="int8").multiply(x)
    assert relative_error(actual, x @ weight.T) < 0.08  # plain rounding gives 0.23


def test_int8_sums_do_not_overflow(kernels):
    x = torch.zeros(1, 16384)
    x[:, ::64] = 1  # which the rotation turns into the largest value everywhere
    actual = Packer(kernels, torch.float32).pack([x], quantize="int8").multiply(x)
    # Every activation is 127 exactly. So is every weight, unless the level lets only the sum of two
    # neighbours reach 127: then each is 63.5, and rounding moves it by a half, or 1 part in 127.
    rounding = 1 / 127 if kernels.pairs_saturate else 0
    assert abs(actual.item() / 256 - 1) == pytest.approx(rounding, abs=1e-4)


@pytest.mark.parametrize("quantize", ["none", "int8", "int4", "grouped8"])
def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(kernels, quantize, set_threads):
    x, weight = torch.randn(50, 200), torch.randn(150, 200).bfloat16()
    matrix = Packer(kernels, torch.float32).pack([weight], quantize=quantize)
    together = matrix.multiply(x)
    for threads, size in [(1, 1), (3, 7), (5, 20)]:
        set_threads(threads)
        assert torch.equal(torch.cat([matrix.multiply(part) for part in x.split(size)]), together)


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_lone_row_has_the_same_bits_over_many_panels(kernels, dtype, quantize, set_threads):
    set_threads(2)
    x, weight = torch.randn(2, 200), torch.randn(315, 200).to(dtype)
    matrix = Packer(kernels, torch.float32).pack([weight], torch.randn(315), quantize=quantize)
    assert torch.equal(matrix.multiply(x[1:]), matrix.multiply(x)[1:])


def test_weights_take_16_bits_only_where_nothing_is_lost(kernels):
    if kernels.operand != torch.float32:
        pytest.skip("this level always rounds")
    pack, weight = Packer(kernels, torch.float32).pack, torch.randn(9, 9)
    assert pack([weight]).tensors["data"].dtype == torch.float32
    assert pack([weight.bfloat16().float()]).tensors["data"].dtype == torch.bfloat16
    assert pack([weight.half().float()]).tensors["data"].dtype == torch.float16
    assert pack([weight.bfloat16(), weight]).tensors["data"].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_of_joined_weights_can_be_looked_up(kernels, dtype):
    parts = [torch.randn(rows, 37).to(dtype) for rows in (5, 70, 61)]
    matrix = Packer(kernels, torch.float32).pack(parts)
    ids = torch.randperm(136).view(2, -1)
    assert torch.equal(matrix.look_up(ids), torch.cat(parts).to(kernels.operand).float()[ids])
    for bad in (-1, 136):
        with pytest.raises(IndexError):
            matrix.look_up(torch.tensor([bad]))
