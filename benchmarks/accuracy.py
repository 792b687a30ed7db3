"""`python -m benchmarks.accuracy TEXT...`: a chat model's KL from BF16 by each method, on text that none has seen.

Each folder is made by `seatrial quantize`, as a user would make it, and is measured in plain transformers.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import servers
from conf.schema import ModelSettings
from modeling.folder.source import Source, open_source
from modeling.kinds.lookup import load_model, uncached
from modeling.network.loading import load_tokenizer

PIECES, TOKENS = 8, 192  # of each file


def pieces_of(source: Source, file: str) -> list[list[int]]:
    """Returns stretches of the file. Every second one stands as a user's message in the chat template."""
    tokenizer, found = load_tokenizer(source), []
    tokens = tokenizer.encode(Path(file).read_text()[:200_000])
    for index in range(PIECES):
        piece = tokens[index * len(tokens) // PIECES :][:TOKENS]
        chat = [{"role": "user", "content": tokenizer.decode(piece)}]
        found.append(tokenizer.apply_chat_template(chat, return_dict=False) if index % 2 else piece)
    return found


def stock(folder: Path, **options: object) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


@torch.no_grad()
def main(*files: str) -> None:
    source, kl = open_source(ModelSettings.base), {}
    pieces, teacher = {file: pieces_of(source, file) for file in files}, stock(source.weights)
    with tempfile.TemporaryDirectory() as home:
        for method in ("nearest", "auto", "distil"):
            started, out = time.monotonic(), Path(home) / method
            settings = "kind=chat", f"quant.method={method}", "quant.min_agreement=0", "quant.max_kl=1e9"
            servers.run(home, "quantize", ModelSettings.base, str(out), *settings)
            seconds = time.monotonic() - started
            student = stock(out, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))

            def divergence(piece: list[int], student: torch.nn.Module = student) -> float:
                p, q = (model(torch.tensor([piece])).logits[0].log_softmax(-1) for model in (teacher, student))
                return (p.exp() * (p - q)).sum(-1).mean().item()

            each = {Path(file).name: sum(map(divergence, own)) / PIECES for file, own in pieces.items()}
            kl[method] = sum(each.values()) / len(each)
            print(
                f"{method}: KL {kl[method]:.4f}, {kl[method] / kl['nearest']:.2f}x, in {seconds:.0f} s.",
                each,
                flush=True,
            )
        ours, piece = load_model(open_source(out), "chat", uncached("fp32")), pieces[files[0]][0]
        found, expected = ours.head(ours.backbone([tuple(piece)]).states), student(torch.tensor([piece])).logits[0]  # type: ignore[attr-defined]
        print(
            f"Our logits differ from transformers' by {(found - expected).norm() / expected.norm():.2g} of their norm."
        )
        print(*(path.read_text()[:700] for path in Path(home).glob("runs/*/result.json")))


if __name__ == "__main__":
    main(*sys.argv[1:])
