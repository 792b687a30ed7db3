"""Pictures in a state, against the whole model in plain transformers."""

import base64
from unittest import mock

import pytest
import torch
import transformers
import typesafe_sdk
from PIL import Image

from conf.schema import EngineSettings
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.folder.source import open_source
from modeling.kinds.decision.model import DecisionModel
from modeling.kinds.decision.request import parse_request
from modeling.kinds.lookup import uncached
from modeling.kinds.request import RequestError, TooLongError
from modeling.network.loading import load_network
from tests.support import seeing
from tests.support.decisions import ask, load, numbers
from tests.support.gateway import Gateway

IMAGES = [seeing.picture(0), seeing.picture(1, (16, 48))]
QUESTIONS = {
    "cat": {"type": "noul", "instructions": "Is it a cat?"},
    "size": {"type": "choice", "instructions": "Which is larger?", "criteria": {"first": None, "second": None}},
}
BODY = {
    "state": "Compare img-1 with img-10.",
    "questions": QUESTIONS,
    "assets": {name: {"data_base64": seeing.encoded(x)} for name, x in zip(("img-1", "img-10"), IMAGES, strict=True)},
}


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp("sighted"))


@pytest.fixture(scope="module")
def expected(sighted):
    tokenizer, frame = seeing.tokenizer(), "<|vision_start|><|image_pad|><|vision_end|>"
    whole = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(sighted, dtype=torch.float32)
    config = transformers.decision.DecisionConfig(sanitize_control_tokens=False)
    rows = []
    for inputs, [asked] in config.prepare_inputs(
        {"state": f"Compare {frame} with {frame}.", "questions": QUESTIONS}, tokenizer
    ):
        logits = whole(**seeing.plain_inputs(sighted, inputs["input_ids"][0].tolist(), IMAGES)).logits[0, -1]
        rows.append(logits[tokenizer.convert_tokens_to_ids(asked.labels)].softmax(-1).tolist())
    return [rows[0][0], *rows[1]]


@pytest.mark.parametrize("shares", [True, False])
def test_pictures_give_what_the_whole_model_gives(sighted, expected, shares):
    source, engine = open_source(sighted), uncached("fp32")
    model = DecisionModel(load_network(source, CpuBackend(), engine, shares), source, engine)
    other = {"state": "", "questions": QUESTIONS, "assets": {"unnamed": seeing.data_url(seeing.picture(5))}}
    found, about_other, blind = ask(model, BODY, other, other | {"assets": None})
    assert list(numbers(found).values()) == pytest.approx(expected, abs=1e-5)
    assert numbers(about_other) != pytest.approx(numbers(blind), abs=1e-3)


def test_a_picture_is_computed_once_for_all_questions_and_later_requests(sighted, expected, monkeypatch):
    model = load(sighted, EngineSettings(activations="fp32", prefix_cache_mb=8))
    monkeypatch.setattr(model._tower, "forward", tower := mock.Mock(wraps=model._tower.forward))
    ask(model, BODY | {"questions": {name: {"type": "noul", "instructions": name} for name in "abc"}})
    assert list(numbers(ask(model, BODY)[0]).values()) == pytest.approx(expected, abs=1e-5)
    assert tower.call_count == 2
    swapped = BODY | {
        "assets": dict(zip(BODY["assets"], map(seeing.data_url, [seeing.picture(9), IMAGES[1]]), strict=True))
    }
    assert numbers(ask(model, swapped)[0]) == pytest.approx(numbers(ask(load(sighted), swapped)[0]), abs=1e-5)


def test_both_clients_send_pictures_and_get_the_same(sighted, expected):
    with Gateway(sighted, kind="decision").serving() as gateway:
        gateway.add("eyes")
        first, second = (typesafe_sdk.Image(base64.b64decode(seeing.encoded(image))) for image in IMAGES)
        with typesafe_sdk.TypeSafeClient(api_key="any", base_url=gateway.url) as client:
            reply = client.system_one(
                state="Compare <a> with <b>.", questions=QUESTIONS, assets={"<a>": first, "<b>": second}, model="eyes"
            )
        assert reply.answers["cat"].noul == pytest.approx(expected[0], abs=0.02)

        texts = [{"type": "input_text", "text": text} for text in ("Compare ", " with ", ".")]
        images = [{"type": "input_image", "image_url": seeing.data_url(image)} for image in IMAGES]
        content = [texts[0], images[0], texts[1], images[1], texts[2]]
        asked = {"model": "eyes", "questions": [{"type": "predicate", "instructions": "Is it a cat?"}]}

        def post():
            return gateway.http.post("/v1/decisions", json=asked | {"input": [{"role": "user", "content": content}]})

        assert post().json()["answers"][0]["probability"] == pytest.approx(reply.answers["cat"].noul, abs=1e-3)
        images[0]["image_url"] = seeing.data_url(seeing.picture(size=(1000, 800)))  # over 2 MiB, and scaled down
        assert 900 < post().json()["usage"]["input_tokens"] < 1200
        images[0]["image_url"] = f"{gateway.url}/health"
        assert (post().status_code, "no URL is fetched" in post().text) == (400, True)
        form = {"content-type": "multipart/form-data; boundary=x"}
        assert gateway.http.post("/v1/systemone", content=b"nonsense", headers=form).status_code == 422


@pytest.mark.parametrize(
    ("asset", "error", "message"),
    [
        (lambda: "file:///etc/hostname", RequestError, "no URL is fetched"),
        (lambda: {"data_base64": "/etc/hostname"}, RequestError, "is not a whole PNG"),
        (lambda: {"data_base64": seeing.encoded(IMAGES[0], "TIFF")}, RequestError, "is not a whole PNG"),
        (lambda: {"data_base64": "A" * (12 << 20)}, TooLongError, "larger than 8 MiB"),
        (lambda: {"data_base64": seeing.encoded(Image.new("1", (6000, 6000)))}, TooLongError, "pixels"),
        (lambda: {"data_base64": seeing.encoded(Image.new("1", (6000, 2)))}, RequestError, "200 times"),
    ],
)
def test_a_bad_picture_is_refused_by_its_header(asset, error, message):
    with pytest.raises(error, match=message):
        parse_request(BODY | {"assets": {"a": asset()}})


def test_a_cut_picture_and_a_blind_model_are_refused_and_a_turned_one_is_set_upright(sighted, base):
    model, whole = load(sighted), seeing.encoded(IMAGES[0])
    with pytest.raises(RequestError, match="is not a whole PNG"):
        model.encode(BODY | {"assets": {"a": {"data_base64": whole[:2000]}}})
    with pytest.raises(RequestError, match="takes text only"):
        load(base).encode(BODY)
    (exif := Image.Exif())[0x0112] = 6  # as a telephone that was held upright stores it
    turned = seeing.encoded(IMAGES[0].rotate(90, expand=True), exif=exif)
    one, other = (model.encode(BODY | {"assets": {"a": {"data_base64": x}}}) for x in (whole, turned))
    assert one.prompts == other.prompts


def test_a_table_of_pictures_is_learned(sighted, start_loop, tmp_path):
    def row(number):
        image = Image.new("RGB", (16, 16), (200 + number, 0, 0) if number % 2 else (0, 0, 200 + number))
        return f'"{seeing.data_url(image)}",{"red" if number % 2 else "blue"}'

    (table := tmp_path / "colours.csv").write_text("\n".join(["image,colour", *map(row, range(40))]))
    loop = start_loop(
        tmp_path / "run", f"model.base={sighted}", f"data.train={table}", "train.steps=20", "train.lr=1e-2"
    )
    loop.train({"worker": "w"})
    assert check_reload(tmp_path / "run/model", "fp32") < 1e-4
    bodies = [
        {"state": "", "assets": {"x": seeing.data_url(Image.new("RGB", (16, 16), name))}} for name in ("red", "blue")
    ]
    assert [answers["colour"]["choice"] for answers in ask(load(tmp_path / "run"), *bodies)] == ["red", "blue"]
