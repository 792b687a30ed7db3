"""Several adapters on one copy of a base."""

import asyncio
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from conf.errors import CheckError, InputError
from conf.load import load
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.folder.source import open_source
from modeling.kinds.chat.loading import load_chat
from modeling.kinds.chat.render import Turn
from modeling.kinds.chat.shared import SharedBase
from registry.stores import Stores
from serve.control.conversion import convert
from serve.replica.loading import fetch
from serve.replica.shared import SharedReplica
from tests.support import tiny
from tests.support.command import LOOSE_GATE

BODY = {"messages": [{"role": "user", "content": "My parcel is late."}], "max_tokens": 8, "temperature": 0}


@pytest.fixture(autouse=True)
def leave_this_process_as_it_is(monkeypatch):
    for name in (
        "modeling.backends.machine.claim",
        "modeling.backends.cpu.backend.CpuBackend.share_threads",
        "gc.freeze",
    ):
        monkeypatch.setattr(name, lambda *_: None)


def stored(model, precision, *overrides):
    stores = Stores.from_environment()
    settings = load(None, ["kind=chat", "chat.share_base=true", "chat.cache_mb=8", *LOOSE_GATE, *overrides])
    submission = stores.registry().create(str(model), "bot", precision, settings)
    return replace(submission, **convert(submission, stores.artifacts_url, None, None))


async def started(submission):
    await (replica := object.__new__(SharedReplica)).__init__(
        "chat", submission.settings.engine, Stores.from_environment().artifacts_url
    )
    return replica


@pytest.mark.parametrize("precision", ["bf16", "fp4"])
def test_each_member_answers_as_it_would_alone_from_the_same_weights(base, tmp_path, precision):
    models = [base, *(tiny.save_adapter(tmp_path / str(seed), base, seed) for seed in (1, 2))]
    members, artifacts = [stored(model, precision) for model in models], Stores.from_environment().artifacts()
    assert len({member.application for member in members}) == 1
    assert stored(base, "bf16", "serve.replicas=2").application != members[0].application
    assert check_reload(artifacts.fetch(members[1].id, members[1].artifact_hash), "fp32") < 1e-4
    alone = [
        model.run([model.encode(BODY)])[0]
        for model in (load_chat(fetch(m, artifacts), m.settings.engine, m.settings.chat, CpuBackend()) for m in members)
    ]
    assert len({reply.choices[0].text for reply in alone}) == 3

    async def use():
        replica = await started(members[0])
        await replica.admit(members[1])
        artifacts.remove(members[1].id)  # the one that brought the weights
        assert await asyncio.gather(*(replica.infer(BODY, member) for member in members)) == alone
        hf_models = [loading.result().model.hf_model for loading in replica._runners.values()]
        assert len({frozenset(tensor.data_ptr() for tensor in hf_model.buffers()) for hf_model in hf_models}) == 1

        await anext(running := replica.stream(BODY | {"stream": True}, members[2]))
        await replica.evict(members[2])
        assert [piece async for piece in running][-1].is_last
        assert await replica.infer(BODY, members[2]) == alone[2]  # a late request
        assert members[2].id not in replica._runners

        await replica.evict(members[1])
        with pytest.raises(CheckError, match="missing or was altered"):
            await replica.admit(members[1])
        replica.check_health()
        assert list(replica._runners) == [members[0].id]

    asyncio.run(use())


def lora(folder, base, seed, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)
    (adapted := peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(
        folder
    )
    return folder, adapted.float().eval()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_that_advance_together_each_give_what_peft_gives(tmp_path, family):
    base, settings = tiny.save(tmp_path / "base", family), load(None, ["chat.cache_mb=8", "engine.activations=fp32"])
    some = ["c_attn"] if family == "gpt2" else ["q_proj", "o_proj"]
    every = some if family == "qwen3_moe" else "all-linear"
    options = [{"r": 4, "target_modules": every}, {"r": 16, "target_modules": some, "use_rslora": True}]
    options += [{"target_modules": some, "rank_pattern": {some[0]: 2}, "layers_to_transform": [1]}]
    sources = [lora(tmp_path / str(seed), base, seed, **given) for seed, given in enumerate(options)]
    sources.insert(1, (base, transformers.AutoModelForCausalLM.from_pretrained(base).float()))
    shared = SharedBase(settings.engine, CpuBackend())
    members = [(shared.adapt(open_source(folder), settings), reference) for folder, reference in sources]
    engines = {model.engine for model, _ in members}
    assert len(engines) == (4 if family == "qwen3_moe" else 1)

    for _ in range(2):  # the same prompt for all, so that a cache which they shared would show
        body = BODY | {"logprobs": 0, "ignore_eos": True}
        running = [(m.generation(m.encode(body)), m, reference) for m, reference in members * 2]
        for generation, model, _ in running:
            model.engine.generations.append(generation)
        for engine in [*engines] * 8:  # a step for each token, however many adapters there are
            engine.step()
        for generation, model, reference in running:
            [reply], start = generation.replies, len(generation.request.prompt)
            path = torch.tensor([reply.path])
            expected = reference(path).logits[0, start - 1 : -1].log_softmax(-1).gather(1, path[0, start:, None]).sum()
            found = reply.log_likelihood, model.log_likelihood(Turn(reply.path, start))
            assert (reply.length, found) == (8, pytest.approx([expected.item()] * 2, abs=2e-3))
        shared.forget(members.pop(0)[0])


def test_an_adapter_that_is_not_finite_cannot_spoil_its_neighbours(base, tmp_path):
    folder, adapted = lora(tmp_path / "adapter", base, 0)
    next(weight for name, weight in adapted.named_parameters() if "lora_B" in name).data[0] = torch.nan
    adapted.save_pretrained(folder)
    with pytest.raises(InputError, match="not finite"):
        SharedBase(load(None).engine, CpuBackend()).adapt(open_source(folder), load(None, ["chat.cache_mb=8"]))


def test_an_adapter_that_would_write_into_the_base_is_refused(base, tmp_path):
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    adapted.active_peft_config.base_model_name_or_path = str(base)
    adapted.to(torch.bfloat16).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="needs plain LoRA on the blocks.*norm"):
        stored(open_source(tmp_path / "adapter").folder, "bf16")
