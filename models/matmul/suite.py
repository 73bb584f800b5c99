"""The batches that every backend must pass."""

from ..quantization.scheme import QuantScheme
from .config import ExpertShape, LinearShape
from .samples import ExpertSample, LinearSample

EXPERT_CASES = {
    "one token": ExpertSample(ExpertShape(16, 128, 64), 1, 4),
    "decode": ExpertSample(ExpertShape(6, 256, 96), 8, 2, num_padded=3, routing="skewed", has_bias=True),
    "only padding": ExpertSample(ExpertShape(6, 256, 96), 8, 2, num_padded=8, has_bias=True),
    "long sums": ExpertSample(ExpertShape(3, 1664, 64), 8, 2, num_padded=1),
    "low tiles": ExpertSample(ExpertShape(12, 128, 64), 24, 2, num_padded=2, routing="skewed"),
    "another device's experts": ExpertSample(ExpertShape(8, 64, 128), 32, 2, num_padded=4, routing="remote"),
    "float16": ExpertSample(ExpertShape(8, 192, 64, "float16"), 48, 2, num_padded=5, routing="skewed", has_bias=True),
    "sizes in sixteens": ExpertSample(ExpertShape(4, 112, 80), 8, 2, num_padded=1, has_bias=True),
    "sizes in thirty-twos": ExpertSample(ExpertShape(4, 160, 96), 60, 2, num_padded=1, has_bias=True),
    "prefill": ExpertSample(ExpertShape(4, 320, 128), 270, 2, num_padded=9, routing="skewed", has_bias=True),
    "many choices": ExpertSample(ExpertShape(24, 64, 64), 70, 10, num_padded=3, routing="remote"),
}

FP8_BY_CHANNEL = QuantScheme("fp8")
FP8_BY_BLOCK = QuantScheme("fp8", 128)
INT4 = QuantScheme("int4", 128)
INT4_WITH_ZEROS = QuantScheme("int4", 128, has_zeros=True)
MXFP4 = QuantScheme("fp4", 32)

LINEAR_CASES = {
    "fp8 decode": LinearSample(LinearShape(128, 512, FP8_BY_BLOCK), 8),
    "fp8 by channel, one token": LinearSample(LinearShape(320, 1152, FP8_BY_CHANNEL), 1),
    "fp8 with a short last group": LinearSample(LinearShape(80, 320, FP8_BY_BLOCK, "float16"), 13),
    "fp8 in thirty-twos": LinearSample(LinearShape(128, 160, QuantScheme("fp8", 32)), 32),
    "fp8 prefill": LinearSample(LinearShape(208, 768, FP8_BY_BLOCK), 200),
    "fp8 by channel, split prefill": LinearSample(LinearShape(128, 1024, FP8_BY_CHANNEL), 40),
    "int4 decode": LinearSample(LinearShape(64, 1024, INT4_WITH_ZEROS), 8),
    "int4 by channel, one token": LinearSample(LinearShape(320, 1280, QuantScheme("int4")), 1),
    "int4 with a short last group": LinearSample(LinearShape(80, 320, INT4_WITH_ZEROS), 13),
    "int4 in float16": LinearSample(LinearShape(128, 1024, QuantScheme("int4", 64, has_zeros=True), "float16"), 32),
    "int4 in thirty-twos": LinearSample(LinearShape(144, 288, QuantScheme("int4", 32)), 50),
    "int4 prefill": LinearSample(LinearShape(208, 384, INT4), 200),
    "fp4 decode": LinearSample(LinearShape(128, 576, MXFP4), 8),
    "fp4 in float16": LinearSample(LinearShape(96, 480, MXFP4, "float16"), 16),
    "fp4 prefill": LinearSample(LinearShape(160, 320, MXFP4), 130),
}


def _experts(
    count: int, hidden: int, inner: int, up: QuantScheme | None, down: QuantScheme | None, num_tokens: int
) -> ExpertSample:
    shape = ExpertShape(count, hidden, inner, "bfloat16", up, down)
    return ExpertSample(shape, num_tokens, 2, num_padded=3, routing="skewed", has_bias=True)


QUANTIZED_EXPERT_CASES = {
    "fp8 decode": _experts(4, 256, 128, FP8_BY_BLOCK, FP8_BY_BLOCK, 8),
    "fp8 by channel, low tiles": _experts(6, 128, 192, FP8_BY_CHANNEL, FP8_BY_CHANNEL, 40),
    "fp8 prefill": _experts(3, 256, 128, FP8_BY_BLOCK, FP8_BY_BLOCK, 150),
    "int4 decode": _experts(4, 256, 128, INT4_WITH_ZEROS, INT4_WITH_ZEROS, 8),
    "int4 prefill": _experts(3, 256, 128, INT4, QuantScheme("int4", 32), 150),
    "fp4 decode": _experts(4, 192, 96, MXFP4, MXFP4, 8),
    "fp4 prefill": _experts(3, 320, 160, MXFP4, MXFP4, 150),
    "only up is quantized": _experts(8, 128, 80, INT4, None, 24),
    "only down is quantized": _experts(3, 80, 128, None, FP8_BY_CHANNEL, 48),
}
