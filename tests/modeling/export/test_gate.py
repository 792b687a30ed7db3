"""How the fidelity gate gathers answers, and what it does about a model that falls short."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from conf.errors import CheckError, InputError
from conf.schema import QuantSettings
from modeling.export import gate
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.image.kind import PictureFidelity
from modeling.kinds.lookup import kind_named
from modeling.kinds.samples import Samples
from tests.support import tiny

YES, NO = torch.tensor([0.51, 0.49]), torch.tensor([0.49, 0.51])


def measure(flips, vary=lambda body, nonce: {"id": nonce}, encode=lambda body: body["id"]):
    """Of a model that changes its answer for the ids that `flips` names."""

    def model(answer):
        return SimpleNamespace(
            encode=lambda body: SimpleNamespace(id=encode(body), tokens=100),
            outputs=lambda batch: [answer(request.id) for request in batch],
        )

    dense, fp4 = model(lambda _: YES), model(lambda id: NO if flips(id) else YES)
    return gate.measure(kind_named("decision"), dense, fp4, [{"id": id} for id in range(100)], vary, QuantSettings())


@pytest.mark.parametrize(
    ("flips", "answers", "agreement"),
    [
        (lambda id: id < 2, 100, 0.98),  # clearly passes
        (lambda id: id < 20, 100, 0.8),  # clearly fails
        (lambda id: id < 11, 200, 0.945),  # an unlucky start
        (lambda id: id < 9 or id % 4 == 0 < id // 1000, 200, 0.83),  # a lucky one
        (lambda id: id % 10 == 0, 400, 0.9),  # never clear, so the figure itself decides
    ],
)
def test_more_answers_are_gathered_only_while_chance_could_decide(flips, answers, agreement):
    found = measure(flips)
    assert (found.answers, found.agreement) == (answers, agreement)
    assert bool(found.breaches(QuantSettings())) == (agreement < 0.9)


def test_with_no_more_requests_to_ask_the_first_answers_decide():
    def encode(body):
        if body["id"] >= 1000:
            raise InputError("too long")
        return body["id"]

    assert measure(lambda id: id < 11, encode=encode).answers == measure(lambda id: id < 11, vary=None).answers == 100


def test_pictures_are_near_their_limit_by_the_spread_of_their_errors():
    def is_clear(*errors):
        parts = [PictureFidelity.of([torch.zeros(4)], [torch.full((4,), error**0.5)]) for error in errors]
        return gate.is_clear(PictureFidelity.margins(parts, QuantSettings(min_psnr=20)))

    assert [is_clear(0.008, 0.0081), is_clear(0.001, 0.015), is_clear(0.02, 0.021)] == [True, False, True]


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """Of its eight blocks, the sixth adds far more to the result than the others."""
    model, folder = tiny.model(num_hidden_layers=8), tmp_path_factory.mktemp("fragile")
    for index, layer in enumerate(model.model.layers):
        for projection in (layer.self_attn.o_proj, layer.mlp.down_proj):
            projection.weight.data *= 10 if index == 5 else 0.002
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    bodies = [kind_named("chat").request_about(f"One. {ticket['state']}", 0) for ticket in tiny.TICKETS[:12]]
    return Export(open_source(folder), "chat", Samples(bodies[:4], bodies[4:]))


def test_the_worst_block_stays_in_bf16_and_the_record_says_so(fragile, tmp_path):
    figures = fragile.to_fp4(tmp_path / "out", QuantSettings("nearest", max_kl=1e-3)).to_json()
    assert (figures["kept_dense"]["blocks"], figures["kept_dense"]["share"]) == (["model.layers.5"], 1 / 8)
    assert figures["kl"] <= 1e-3 < figures["kept_dense"]["before"]["kl"]
    packed = {name.split(".")[2] for name in load_file(tmp_path / "out/model.safetensors") if "weight_packed" in name}
    assert packed == set("0123467")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_kl": 1e-3, "max_dense_share": 0.1}, r"max_kl=0.001\. Alone, these layers hurt most: model.layers.5"),
        ({"max_kl": 1e-12}, "with 2 blocks in BF16, by quant.max_dense_share=0.25"),
    ],
)
def test_past_its_share_the_gate_still_refuses(fragile, tmp_path, settings, words):
    with pytest.raises(CheckError, match=words):
        fragile.to_fp4(tmp_path / "out", QuantSettings("nearest", **settings))
    assert not (tmp_path / "out").exists()
