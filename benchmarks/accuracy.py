"""`python -m benchmarks.accuracy [MODEL]`: KL from BF16, calibrated against round to nearest, on unseen text."""

import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import torch

from conf.schema import ModelSettings, QuantSettings
from modeling.backends import machine
from modeling.backends.select import default_backend
from modeling.export.writer import Export
from modeling.folder.source import Source, open_source
from modeling.kinds.agreement import Agreement
from modeling.kinds.lookup import uncached
from modeling.kinds.samples import read_samples
from modeling.network.loading import load_network, load_tokenizer


@torch.no_grad()
def next_tokens(source: Source, texts: list[str]) -> Any:
    network, tokenizer = load_network(source, default_backend(), uncached()), load_tokenizer(source)
    hidden = network.backbone([tuple(tokenizer.encode(text)) for text in texts])
    return (hidden.states.float().cpu() @ network.hf_model.get_output_embeddings().weight.float().cpu().T).softmax(-1)


def main(model: str = ModelSettings.base) -> None:
    machine.claim()
    source = open_source(model)
    export = Export(source, "decision", read_samples(source.folder, "decision"))
    texts = [str(body["state"]) for body in export.samples.validation]
    reference, kl = next_tokens(source, texts), {}
    with tempfile.TemporaryDirectory() as scratch:
        for method in ("nearest", "auto"):
            figures = export.to_fp4(out := Path(scratch) / method, QuantSettings(method, min_agreement=0, max_kl=1e9))
            tokens = Agreement.of(reference, next_tokens(open_source(out), texts))
            kl[method] = tokens.kl, cast(Agreement, figures.fidelity).kl
            print(f"{method}, on next tokens: {tokens}. On answers: {figures}.")
    on_tokens, on_answers = (ours / nearest for ours, nearest in zip(kl["auto"], kl["nearest"], strict=True))
    print(f"Calibrated against nearest: {on_tokens:.2f}x on tokens, {on_answers:.2f}x on answers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
