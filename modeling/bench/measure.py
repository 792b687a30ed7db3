"""Measures one subject. It expects a process of its own, so that the memory figures are the subject's."""

import gc
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch

from modeling.backends import machine
from modeling.backends.base import Backend
from modeling.backends.select import default_backend
from modeling.bench.subjects import Subject
from quant.layers import blocks, linears
from quant.swap import kernels_in

BATCH_SIZES = 1, 8
MIN_PASSES, MIN_SECONDS = 3, 6.0  # for each batch size, after one pass to warm up


@dataclass(frozen=True)
class BatchTimes:
    p50_ms: float
    p95_ms: float
    requests_per_s: float
    latencies_ms: list[float]


@dataclass(frozen=True)
class Measurement:
    device: str
    kernels: list[str]
    shortcuts: dict[str, str]
    load_s: float
    memory: dict[str, int]  # in bytes; which peaks are known depends on the backend
    batches: dict[str, BatchTimes]  # by batch size

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in asdict(self).items() if key != "memory"} | self.memory


def measure(
    load: Callable[[Backend], Subject], threads: int | None, least_s: float
) -> tuple[Measurement, list[list[float]]]:
    """Returns the figures, and the subject's outputs for its inputs."""
    machine.claim(threads)
    backend = default_backend()
    before, started = _resident(backend), time.perf_counter()
    subject = load(backend)
    load_s = time.perf_counter() - started
    outputs = [row.tolist() for item in subject.inputs for row in subject.run([item])]
    layers = [layer for block in blocks(subject.decoder).values() for layer in linears(block).values()]
    device, kernels = backend.describe(), sorted({kernel for layer in layers for kernel in kernels_in(layer)})
    memory = {
        "resident_bytes": _resident(backend) - before,
        "weight_bytes": _bytes([subject.decoder]),
        "linear_bytes": _bytes(layers),
    }
    gc.freeze()  # as a replica does
    batches = {str(size): _time(subject, size, least_s) for size in BATCH_SIZES}
    gc.unfreeze()  # or Triton reports leaks as the process ends
    return Measurement(
        device, kernels, backend.shortcuts.report, load_s, memory | backend.peak_memory(), batches
    ), outputs


def _time(subject: Subject, size: int, least_s: float) -> BatchTimes:
    batches = [subject.inputs[start : start + size] for start in range(0, len(subject.inputs), size)]
    for batch in batches:
        subject.run(batch)
    seconds: list[float] = []
    while len(seconds) < MIN_PASSES * len(batches) or sum(seconds) < least_s:
        for batch in batches:
            started = time.perf_counter()
            subject.run(batch)
            seconds.append(time.perf_counter() - started)
    return BatchTimes(
        p50_ms=1000 * float(np.percentile(seconds, 50)),
        p95_ms=1000 * float(np.percentile(seconds, 95)),
        requests_per_s=size * len(seconds) / sum(seconds),
        latencies_ms=[1000 * value for value in seconds],
    )


def _resident(backend: Backend) -> int:
    machine.release_freed_memory()
    return backend.resident_bytes()


def _bytes(modules: list[torch.nn.Module]) -> int:
    return sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers()))
