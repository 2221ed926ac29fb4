"""The table of weight formats, and the kernels that multiply by them."""

from collections.abc import Iterator
from enum import StrEnum

from gguf import GGMLQuantizationType

from ds4run.tensor_types import F8_E4M3, GGML_QUANT_SIZES, Q2_0

Format = GGMLQuantizationType

# Products with these keep float32's precision, on matrix cores too.
FLOAT_FORMATS = (Format.F32, Format.F16, Format.BF16)

# A new format takes a header of its name in kernels/formats, and a place here.
FORMATS = (
    *FLOAT_FORMATS,
    F8_E4M3,
    Format.Q8_0,
    Format.Q4_0,
    Format.Q4_1,
    Format.Q5_0,
    Format.Q5_1,
    Q2_0,
    Format.Q1_0,
    Format.Q2_K,
    Format.Q3_K,
    Format.Q4_K,
    Format.Q5_K,
    Format.Q6_K,
    Format.IQ1_S,
    Format.IQ1_M,
    Format.IQ2_XXS,
    Format.IQ2_XS,
    Format.IQ2_S,
    Format.IQ3_XXS,
    Format.IQ3_S,
    Format.IQ4_NL,
    Format.IQ4_XS,
    Format.MXFP4,
    Format.NVFP4,
)


class Scaled(StrEnum):
    """The formats of kernels/formats/scaled.h, which only experts can have."""

    INT8 = "ScaledI8"
    FP8 = "ScaledFP8"


ExpertFormat = Format | Scaled

NARROW_TILE, WIDE_TILE = 32, 128  # the most tokens of a block in kernels/gpu/matmul.hip

# How far apart the runs of a slice lie, unless they are neighbours: see each `run_start`.
_RUN_GAPS: dict[ExpertFormat, int] = {
    **dict.fromkeys((Format.Q2_K, Format.Q3_K, Format.Q4_K, Format.Q5_K), 32),
    Format.Q6_K: 64,
}
HALF_PARTS = {"HalfRow": 1, "HalfPairRow": 2, "HalfTripleRow": 3}  # of kernels/common/activations.h
HALF_PARTS |= {f"Runs{gap}Row": 1 for gap in (16, 32, 64)}

Kernel = tuple[str, *tuple[str | int | Format, ...]]
"""A template, and its arguments."""


def is_float(weights: ExpertFormat) -> bool:
    """Whether the values are floats, and not whole numbers under a scale."""
    return weights in (*FLOAT_FORMATS, F8_E4M3, Scaled.FP8)


def row_bytes(weights: ExpertFormat, columns: int) -> int:
    """0 for a format whose table does not point at its rows."""
    if isinstance(weights, Scaled):
        return 0
    values, nbytes = GGML_QUANT_SIZES[weights]
    return columns // values * nbytes


def dot_layouts(weights: ExpertFormat) -> tuple[str, ...]:
    """The layouts of activations that dot products with these weights take, the fastest first."""
    return ("FloatRow",) if is_float(weights) else ("Q8Row", "FloatRow")


def matvec_shapes(weights: Format, layout: str) -> tuple[tuple[int, int], ...]:
    """The tokens, and the rows of weights, that a team of a GPU's lanes can take at once."""
    if layout != dot_layouts(weights)[0]:
        return (1, 1), (4, 2)
    return (1, 1), (2, 2), (4, 2), (8, 2)


def down_rows(weights: ExpertFormat, layout: str, is_lone: bool) -> int:
    """That a team of a GPU's `expert_down` takes at once. Two suit weights of few bits.

    Several tokens have blocks enough to fill the card, so for them some more bits count as few.
    """
    bits = 8 * row_bytes(weights, 256) / 256
    return 2 if 0 < bits < (5 if is_lone or layout != "Q8Row" else 7) else 1


def tile_widths(weights: ExpertFormat) -> tuple[int, ...]:
    """The most tokens of each kind of block that matrix cores have for these weights."""
    return (WIDE_TILE,) if is_float(weights) else (NARROW_TILE, WIDE_TILE)


def matrix_core_layout(weights: ExpertFormat) -> str:
    """The layout that matrix cores take with these weights."""
    if not is_float(weights):
        return f"Runs{_RUN_GAPS.get(weights, 16)}Row"
    if weights == Format.F32:
        return "HalfTripleRow"
    return "HalfPairRow" if weights in FLOAT_FORMATS else "HalfRow"


def product_kernels(gpu: bool, matrix_cores: bool) -> Iterator[Kernel]:
    yield from (("quantize",), ("expert_sum",), ("silu_and_mul",), ("clear",), ("pad_pairs",))
    if matrix_cores:
        yield ("sum_splits",)
        yield from (("to_half", layout) for layout in HALF_PARTS)
    for weights in FORMATS:
        yield from _dense_kernels(weights, gpu, matrix_cores)
    for experts in (*FORMATS, *Scaled):
        yield from _expert_kernels(experts, gpu, matrix_cores)


def _dense_kernels(weights: Format, gpu: bool, matrix_cores: bool) -> Iterator[Kernel]:
    yield ("dequantize", weights)
    for layout in dot_layouts(weights):
        if gpu:
            yield from (
                ("matvec", weights, layout, *each) for each in matvec_shapes(weights, layout)
            )
        else:
            yield ("matvec", weights, layout)
    if matrix_cores:
        layout = matrix_core_layout(weights)
        yield from (("matmul", weights, layout, width) for width in tile_widths(weights))
    elif not gpu:
        yield from (("matmul", weights, layout) for layout in dot_layouts(weights))


def _expert_kernels(weights: ExpertFormat, gpu: bool, matrix_cores: bool) -> Iterator[Kernel]:
    for layout in dot_layouts(weights):
        yield from (("expert_matvec", weights, layout, matrices) for matrices in (1, 2))
        if gpu:
            team_rows = {down_rows(weights, layout, is_lone) for is_lone in (True, False)}
            yield from (("expert_down", weights, layout, rows) for rows in sorted(team_rows))
            yield from (("grouped_matvec", weights, layout, matrices) for matrices in (1, 2))
        else:
            yield ("expert_down", weights, layout)
    for matrices in (1, 2):
        if matrix_cores:
            for width in tile_widths(weights):
                yield ("expert_matmul", weights, matrix_core_layout(weights), matrices, width)
        elif not gpu:
            yield from (("expert_matmul", weights, each, matrices) for each in dot_layouts(weights))
