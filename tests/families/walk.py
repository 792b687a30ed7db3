"""Takes one family through training, export, quantisation, reloading and generation."""

from dataclasses import dataclass

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open

from conf.errors import CheckError, InputError
from conf.load import load
from conf.schema import QuantSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.chat.request import sample_request
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import Samples
from tests.families.configs import tiny_config
from tests.support import tiny
from train.loop.step import Loop
from train.run.plan import Plan, prepare_run

MOST_PARAMETERS = 40e6
ROWS = [{"prompt": row["state"][:40], "completion": "Yes"} for row in tiny.TICKETS[:12]]
BODIES = [sample_request([{"role": "user", "content": row["prompt"]}], "No") for row in ROWS]
NO_GATE = QuantSettings(min_agreement=0, max_kl=1000, method="gptq")


@dataclass(frozen=True)
class Outcome:
    verdict: str  # passed, refused, wrong, crashed, or "not built" where transformers cannot run it tiny
    note: str = ""


def save_tiny(family, folder, **changes):
    config = tiny_config(family)
    config.update(changes)
    with init_empty_weights():
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < MOST_PARAMETERS, f"it still has {size:,} parameters"
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    assert library_logprobs(folder, range(5, 30)).isfinite().all()
    return folder


@torch.no_grad()
def library_logprobs(folder, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(input_ids=torch.tensor([list(path)])).logits[0].log_softmax(-1)


def generation_error(folder, oracle):
    """Returns how far the log-probabilities of a sampled reply are from transformers', in units of their spread."""
    model = kind_named("chat").serve(open_source(folder), load(None, ["chat.cache_mb=8"]), backend := CpuBackend())
    request = model.encode({**BODIES[0], "max_tokens": 8, "seed": 0, "logprobs": 0, "ignore_eos": True})
    [reply] = model.generate([request])[0].replies
    expected = library_logprobs(oracle, reply.path)[len(request.prompt) - 1 : -1]
    found = torch.tensor([token.logprob for token in reply.delta(0).logprobs])
    errors = (found - expected[range(8), reply.tokens]).abs() / expected.std(-1)
    return errors.median().item(), backend.shortcuts.report


def walk(family, folder):
    try:
        base = save_tiny(family, folder / "base")
    except Exception as error:
        return Outcome("not built", f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")
    try:
        return _steps(base, folder)
    except (InputError, CheckError) as error:
        return Outcome("refused", str(error).replace(f"{folder}/", ""))


def _steps(base, folder):
    data = tiny.write_rows(folder / "rows.jsonl", ROWS)
    settings = [f"model.base={base}", f"data.train={data}", f"out={folder / 'run'}", "chat.cache_mb=8"]
    run = prepare_run(load("sft", [*settings, "train.steps=2", "train.batch_size=4", "train.lr=1e-2"]))
    Loop(run, Plan.from_json(run.read_plan()), folder / "run/data", CpuBackend()).train({"worker": "w"})
    export = Export(open_source(folder / "run"), "chat", Samples(BODIES[:8], BODIES[8:]), settings=load(None, []))
    proofs = [export.to_bf16(bf16 := folder / "bf16"), export.to_fp4(fp4 := folder / "fp4", NO_GATE).proof]
    check_reload(fp4, "fp32")
    if torch.equal(library_logprobs(bf16, range(5, 30)), library_logprobs(base, range(5, 30))):
        return Outcome("wrong", "training changed nothing")
    (dense_error, shortcuts), (fp4_error, _) = generation_error(bf16, bf16), generation_error(fp4, bf16)
    if not (dense_error < 0.05 and fp4_error < 0.8):
        return Outcome("wrong", f"its replies are {dense_error:.2g} off in BF16, and {fp4_error:.2g} in FP4")
    with safe_open(fp4 / "model.safetensors", "pt") as file:
        of_experts = [name for name in file.keys() if ".experts." in name]  # noqa: SIM118
    is_packed = any(name.endswith("weight_packed") for name in of_experts)
    notes = {
        "experts in FP4": is_packed,
        "experts in BF16": of_experts and not is_packed,
        "no cache": shortcuts.get("model's own cache", "on") != "on",
        "plain path": any(proof.plain_because for proof in proofs),
    }
    return Outcome("passed", ", ".join(note for note, holds in notes.items() if holds))
