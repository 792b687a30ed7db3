"""Loads and compiles what every family's process needs, once, before those processes are forked."""

import atexit
import gc
import itertools

import compressed_tensors  # noqa: F401

import tests.families.walk  # noqa: F401
from quant.cpu.gemm import gemm
from quant.cpu.jit import supported_isas
from tests.support import tiny

for fp4, bf16_inputs in itertools.product([False, True], {False, supported_isas()[0] == "avx512_bf16"}):
    gemm(supported_isas()[0], fp4, bf16_inputs)
tiny.tokenizer()
gc.freeze()
atexit.register(gc.unfreeze)
