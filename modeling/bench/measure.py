"""Measures one subject. It expects a process of its own, so that the memory figures are the subject's."""

import gc
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from modeling import machine
from modeling.backends.base import Backend
from modeling.backends.select import default_backend
from modeling.bench.subjects import Subject
from quant.layers import blocks, linears
from quant.swap import kernels_in

BATCH_SIZES = 1, 8
MIN_PASSES, MIN_SECONDS = 3, 6.0  # for each batch size, after one pass to warm up


def measure(load: Callable[[Backend], Subject], threads: int | None, least_s: float) -> dict[str, Any]:
    machine.claim(threads)
    backend = default_backend()
    before, started = _resident(backend), time.perf_counter()
    subject = load(backend)
    load_s = time.perf_counter() - started
    outputs = [row.tolist() for item in subject.inputs for row in subject.run([item])]
    layers = [layer for block in blocks(subject.decoder).values() for layer in linears(block).values()]
    result = {
        "device": backend.describe(),
        "kernels": sorted({kernel for layer in layers for kernel in kernels_in(layer)}),
        "shortcuts": backend.shortcuts.report,
        "load_s": load_s,
        "resident_bytes": _resident(backend) - before,
        "weight_bytes": _bytes([subject.decoder]),
        "linear_bytes": _bytes(layers),
        "outputs": outputs,
    }
    gc.freeze()  # as a replica does
    batches = {str(size): _time(subject, size, least_s) for size in BATCH_SIZES}
    gc.unfreeze()  # or Triton reports leaks as the process ends
    return result | {"batches": batches} | backend.peak_memory()


def _time(subject: Subject, size: int, least_s: float) -> dict[str, Any]:
    batches = [subject.inputs[start : start + size] for start in range(0, len(subject.inputs), size)]
    for batch in batches:
        subject.run(batch)
    seconds: list[float] = []
    while len(seconds) < MIN_PASSES * len(batches) or sum(seconds) < least_s:
        for batch in batches:
            started = time.perf_counter()
            subject.run(batch)
            seconds.append(time.perf_counter() - started)
    return {
        "p50_ms": 1000 * float(np.percentile(seconds, 50)),
        "p95_ms": 1000 * float(np.percentile(seconds, 95)),
        "requests_per_s": size * len(seconds) / sum(seconds),
        "latencies_ms": [1000 * value for value in seconds],
    }


def _resident(backend: Backend) -> int:
    machine.release_freed_memory()
    return backend.resident_bytes()


def _bytes(modules: list[torch.nn.Module]) -> int:
    return sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers()))
