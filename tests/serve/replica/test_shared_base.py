"""Several adapters on one copy of a base."""

import asyncio
from dataclasses import replace

import peft
import pytest
import torch

from conf.errors import CheckError, InputError
from conf.load import load
from modeling.export.reload import check_reload
from modeling.folder.source import open_source
from registry.stores import Stores
from serve.control.conversion import convert
from serve.replica.loading import load as load_replica
from serve.replica.runner import ComputeThread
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
        for model in (load_replica(member, artifacts, ComputeThread(None)) for member in members)
    ]
    assert len({reply.choices[0].text for reply in alone}) == 3

    async def use():
        replica = await started(members[0])
        await replica.admit(members[1])
        artifacts.remove(members[1].id)  # the one that brought the weights
        assert await asyncio.gather(*(replica.infer(BODY, member) for member in members)) == alone
        hf_models = [loading.result()._model.hf_model for loading in replica._runners.values()]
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


def test_an_adapter_that_would_write_into_the_base_is_refused(base, tmp_path):
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    adapted.active_peft_config.base_model_name_or_path = str(base)
    adapted.to(torch.bfloat16).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="needs plain LoRA on the blocks.*norm"):
        stored(open_source(tmp_path / "adapter").folder, "bf16")
