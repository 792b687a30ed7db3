"""`python -m benchmarks.harnesses BIN URL MODEL`: lm-evaluation-harness and GuideLLM, against the default model.

It must be deployed in BF16, and with `engine.activations=fp32` if it is to agree beyond rounding.

BIN is the `bin` folder of an environment with `lm_eval[api,hf]` and `guidellm`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from conf.schema import ModelSettings
from modeling.folder.source import open_source

QUESTIONS = 24
TASK = """
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


def run(folder: Path, *command: str | Path) -> None:
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder)}
    done = subprocess.run(command, cwd=folder, env=os.environ | offline, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])


def harness(programs: Path, folder: Path, name: str, back_end: str, arguments: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the log-likelihood of each choice of each question, and whether it is the greedy one."""
    options = "--tasks", "sums", "--include_path", ".", "--batch_size", "8", "--log_samples", "--output_path", name
    run(folder, programs / "lm_eval", "--model", back_end, "--model_args", arguments, "--device", "cpu", *options)
    [samples] = (folder / name).rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    found = np.array([row["filtered_resps"] for row in rows], dtype=str)
    return found[..., 0].astype(float), found[..., 1] == "True"


def main(programs: str, url: str, model: str) -> None:
    weights, random = open_source(ModelSettings.base).folder, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        for a, b, right in zip(
            *random.integers(1, 10, (2, QUESTIONS)), random.integers(4, size=QUESTIONS), strict=True
        ):
            choices = [f"{a} + {b} = {a + b + place - right}" for place in range(4)]
            rows.append({"question": f"What is {a} + {b}?", "choices": choices, "answer": int(right)})
        (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (folder / "sums.yaml").write_text(TASK)
        remote = f"model={model},base_url={url}/v1/completions,tokenizer={weights},max_retries=1"
        ours, greedy = harness(Path(programs), folder, "http", "local-completions", remote)
        theirs, their_greedy = harness(Path(programs), folder, "own", "hf", f"pretrained={weights},dtype=float32")
        print(
            f"{ours.size} log-likelihoods, of {theirs.mean():.1f} on average, differ by at most "
            f"{abs(ours - theirs).max():.2g}; "
            f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {QUESTIONS} answers and "
            f"{(greedy == their_greedy).sum()} of {greedy.size} greedy flags are the same",
            flush=True,
        )
        options = {
            "backend": f"kind=openai_http,target={url},model={model}",
            "profile": "kind=concurrent,streams=4",
            "constraint": "kind=max_requests,count=24",
            "tokenizer": f"kind=hf_auto,model={weights}",
            "data": "kind=synthetic_text,prompt_tokens=128,output_tokens=32",
            "output": "kind=json,path=load.json",
        }
        run(folder, Path(programs) / "guidellm", "run", *(f"--{key}={value}" for key, value in options.items()))
        [requests] = (found["requests"] for found in json.loads((folder / "load.json").read_bytes())["benchmarks"])
        lengths = {request["output_tokens"] for request in requests["successful"]}
        counts = {outcome: len(requests[outcome]) for outcome in ("successful", "incomplete", "errored")}
        print(f"GuideLLM: {counts}, with replies of {lengths} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
