"""Products with weights that are quantized in groups."""

import pytest
import torch

from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Groups
from blockq.worker.kernels.packer import Packer
from tests.kernels.test_matmul import relative_error

WHOLE_ROW = 1 << 20
LAYOUTS = [
    GroupFormat(2, 16, False),
    GroupFormat(3, 16, True),
    GroupFormat(4, 32, True),
    GroupFormat(4, 128, False),
    GroupFormat(4, 16, False),
    GroupFormat(2, 64, True),
    GroupFormat(5, 32, False),
    GroupFormat(6, 16, True),
    GroupFormat(6, 96, False),
    GroupFormat(8, 32, True),
    GroupFormat(8, WHOLE_ROW, False),
]


def grouped(codes, layout, scales, offsets=None, order=None):
    """The weight, and its values worked out one by one."""
    group = torch.arange(codes.shape[1]) // layout.group_size
    zero = scales * 2 ** (layout.bits - 1) if offsets is None else -offsets
    values = codes * scales[:, group] - zero[:, group]
    if order is not None:
        values = torch.empty_like(values).index_copy_(1, order, values)

    def read(start, end):
        return Groups(*(part[start:end] for part in (codes, scales, offsets) if part is not None))

    return GroupedWeight(tuple(codes.shape), layout, read, order), values


def random_weight(outputs, inputs, layout, order=None, size=1.0):
    codes = torch.randint(2**layout.bits, (outputs, inputs), dtype=torch.uint8)
    scales = torch.randn(outputs, -(-inputs // layout.group_size)) * size
    offsets = -scales * (2 ** (layout.bits - 1) + torch.randn_like(scales))
    return grouped(codes, layout, scales, None if layout.symmetric else offsets, order)


def whole_numbers(rows, inputs):
    """Activations that rounding to bytes leaves as they are."""
    x = torch.randint(-60, 60, (rows, inputs)).float()
    x[:, ::16], x[:, 1::16] = 127, 0
    return x


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_product_and_look_up_equal_the_reference(kernels, layout):
    for rows, outputs, inputs in [
        (1, 30, 1),
        (2, 65, 40),
        (5, 130, 577),
        (100, 17, 200),
        (0, 8, 8),
    ]:
        weight, values = random_weight(outputs, inputs, layout)
        x, bias = whole_numbers(rows, inputs), torch.randn(outputs)
        matrix = Packer(kernels, torch.float32).pack([weight], bias)
        assert relative_error(matrix.multiply(x), x @ values.T + bias) < 1e-3
        assert relative_error(matrix.look_up(torch.arange(outputs)), values) < 1e-3
        assert relative_error(weight.floats(), values) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_largest_codes_and_activations_do_not_overflow(kernels, layout):
    codes = torch.full((3, 256), 2**layout.bits - 1, dtype=torch.uint8)
    scales = torch.ones(3, -(-256 // layout.group_size))
    weight, values = grouped(codes, layout, scales, None if layout.symmetric else scales)
    x = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, 0.0]]).repeat(1, 128)
    actual = Packer(kernels, torch.float32).pack([weight]).multiply(x)
    assert relative_error(actual, x @ values.T) < 0.01


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_scales_beyond_the_range_of_16_bit_floats_are_kept(kernels, size):
    weight, values = random_weight(9, 64, GroupFormat(4, 32, False), size=size)
    matrix = Packer(kernels, torch.float32).pack([weight])
    assert relative_error(matrix.look_up(torch.arange(9)), values) < 1e-3


def test_columns_may_be_in_another_order_than_the_inputs(kernels):
    weight, values = random_weight(70, 100, GroupFormat(4, 32, False), torch.randperm(100))
    x = torch.randn(7, 100)
    actual = Packer(kernels, torch.float32).pack([weight]).multiply(x)
    assert relative_error(actual, x @ values.T) < 0.02
    assert relative_error(weight.floats(), values) < 1e-6


@pytest.mark.parametrize(
    ("layouts", "dtype"),
    [
        ([own for own in LAYOUTS if own.bits < 8], torch.int32),
        ([own for own in LAYOUTS if own.group_size > 16], torch.int32),
        (LAYOUTS, None),  # no kernel has 8 bits in groups of 16, so these become floats
    ],
)
def test_weights_of_different_layouts_can_be_joined(kernels, layouts, dtype):
    weights, values = zip(*(random_weight(21, 200, layout) for layout in layouts), strict=True)
    matrix = Packer(kernels, torch.float32).pack(weights)
    assert matrix.tensors["data"].dtype == (dtype or kernels.operand)
    rows = matrix.look_up(torch.arange(21 * len(layouts)).view(-1, 21))
    for actual, expected in zip(rows, values, strict=True):
        assert relative_error(actual, expected) < (
            4e-3 if matrix.tensors["data"].dtype == torch.bfloat16 else 1e-3
        )


@pytest.mark.parametrize(("layout", "bits"), [(LAYOUTS[2], 4.5), (LAYOUTS[6], 6), (LAYOUTS[7], 7)])
def test_weights_are_not_widened(kernels, layout, bits):
    matrix = Packer(kernels, torch.float32).pack([random_weight(64, 1024, layout)[0]])
    size = sum(tensor.nbytes for tensor in matrix.tensors.values())
    assert size * 8 / (64 * 1024) == pytest.approx(bits, abs=0.04)


@pytest.mark.parametrize(("quantize", "tolerance"), [("int4", 0.1), ("grouped8", 0.015)])
def test_rounded_weights_are_close(kernels, quantize, tolerance):
    x, weight = torch.randn(9, 300), torch.randn(70, 300) * torch.rand(300)
    matrix = Packer(kernels, torch.float32).pack([weight], quantize=quantize)
    assert relative_error(matrix.multiply(x), x @ weight.T) < tolerance
    assert relative_error(matrix.look_up(torch.arange(70)), weight) < tolerance


@pytest.mark.parametrize("quantize", ["int8", "grouped8"])
def test_a_huge_activation_with_tiny_weights_leaves_the_others_their_precision(kernels, quantize):
    x, weight = torch.randn(8, 256), torch.randn(100, 256)
    x[:, 7] = 300
    weight[:, 7] /= 30
    actual = Packer(kernels, torch.float32).pack([weight], quantize=quantize).multiply(x)
    assert relative_error(actual, x @ weight.T) < 0.02  # a rotation alone gives 0.07


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("outputs", [70, 315])  # a lone row takes several of many panels at once
def test_a_row_has_the_same_bits_in_tiles_of_every_height(kernels, layout, outputs, set_threads):
    set_threads(2)
    matrix = Packer(kernels, torch.float32).pack([random_weight(outputs, 200, layout)[0]])
    x = torch.randn(21, 200)
    parts = [matrix.multiply(part) for part in x.split([1, 2, 3, 4, 5, 6])]
    assert torch.equal(torch.cat(parts), matrix.multiply(x))
