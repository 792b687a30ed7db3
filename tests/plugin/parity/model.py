import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import save_file
from torch import nn

from conf.schema import EngineSettings
from modeling.kinds.agreement import Agreement
from modeling.kinds.base import Kind, Measure
from modeling.kinds.request import TokenCounts
from modeling.network.loading import place
from parity.protocol import ParityReply
from quant import checkpoint

SECONDS_FOR_A_REQUEST = 0.05  # so that a test knows the most that a replica can answer
SLOW = Path(os.environ.get("SEATRIAL_HOME", "."), f"slow-{os.getpid()}")  # a test makes this file to slow a replica


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 64), nn.Linear(64, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))

    def forward(self, batch):
        bits = [[2 * (request.number >> bit & 1) - 1 for bit in range(8)] for request in batch]
        hidden = self.first(torch.tensor(bits).to(self.first.weight))
        for block in self.blocks:
            hidden = block(hidden)
        return self.last(hidden)


def write(net, fp4, folder):
    tensors, quantization = checkpoint.with_fp4(net, fp4) if fp4 else (net.state_dict(), None)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))


@dataclass(frozen=True)
class Encoded:
    number: int
    tokens: int = 1


class ParityModel(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.hf_model = net

    @staticmethod
    def encode(body):
        return Encoded(body["number"], body.get("work", 1))

    @torch.no_grad()
    def outputs(self, batch):
        return list(self.hf_model(batch).softmax(-1))

    def run(self, batch):
        time.sleep(SECONDS_FOR_A_REQUEST * (16 if SLOW.exists() else 1) * sum(request.tokens for request in batch))
        answers = zip(batch, self.outputs(batch), strict=True)
        return [ParityReply(bool(chances.argmax()), counts=TokenCounts(request.tokens)) for request, chances in answers]


class ParityKind(Kind):
    markers = ()
    fidelity = Agreement
    measures: ClassVar = {"accuracy": Measure(of_reply=lambda reply, is_odd: float(reply.odd == is_odd))}

    def request_about(self, text, index):
        return {"number": index % 256}

    def stored(self, source):
        checkpoint.read_into(net := Net(), source.weights)
        return net.requires_grad_(False)

    def dense(self, source):
        checkpoint.expand(net := self.stored(source), Net())
        return net

    def load(self, source, engine, backend):
        place(net := self.stored(source), backend, engine, fuse=False)
        return ParityModel(net)

    def write(self, source, hf_model, fp4, to):
        write(hf_model, fp4, to)

    def copy(self, source, to):
        shutil.copytree(source.weights, to, dirs_exist_ok=True)

    def calibration(self, source, hf_model, dense, batches, backend):
        place(hf_model, backend, EngineSettings(), fuse=False, skip_blocks=True)
        return lambda: [hf_model(batch) for batch in batches]
