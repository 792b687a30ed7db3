import base64
import io
import json
import math
import shutil
from pathlib import Path

import diffusers
import numpy as np
import openai
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from apps.commands import evaluation
from conf.errors import CheckError, InputError
from conf.load import load
from conf.schema import QuantSettings, StressSettings
from load_tests.report import summarise
from load_tests.runner import Target, run_locust
from modeling.backends.cpu.backend import CpuBackend
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.image import predictor, skipping
from modeling.kinds.image.kind import PictureFidelity
from modeling.kinds.lookup import kind_of, load_model, outputs, uncached
from modeling.kinds.samples import Samples
from quant.layers import BlockCall
from quant.swap import kernels_in
from tests.support import tiny, tiny_pipelines
from tests.support.gateway import Gateway
from tests.train.loop.test_training import gradient
from train.data.files import DataFile
from train.data.images import read_pictures
from train.loop.step import Loop
from train.recipes.image import trajectories
from train.recipes.schedule import Schedule
from train.run.audit import audit
from train.run.folder import RunFolder
from train.run.plan import Plan, prepare_run

BODIES = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(["dark sky", "bright"] * 3)]
SAMPLING = "image.size=32", "image.steps=4", "image.guidance=3"


def loaded(folder):
    return load_model(open_source(folder), "image", uncached("fp32"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tiny_pipelines.pictures(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    (path := tmp_path_factory.mktemp("prompts") / "prompts.csv").write_text("Prompt\ndark sky\nbright\n")
    return f"data.train={path}"


@pytest.fixture(scope="module")
def teacher(start_loop, photos, tmp_path_factory):
    """A pixel model that has learned to draw dark and bright pictures."""
    out = tmp_path_factory.mktemp("teacher")
    start_loop(out, f"data.train={photos}", "train.steps=40", "image.steps=4", recipe="flow").train({"worker": "w"})
    return out / "model"


@pytest.fixture(scope="module", params=["wan", "sd3"])
def pretrained(request, tmp_path_factory):
    return tiny_pipelines.save(tmp_path_factory.mktemp(request.param), request.param)


def test_the_full_size_recipe_has_the_published_schedule():
    settings = load("fusion-full").train
    for step in range(2001):
        fusion = 1e-4 * ((step + 1) / 100 if step < 100 else (1 + math.cos(math.pi * (step - 100) / 1900)) / 2)
        blocks = 1e-5 * (max(0, step - 99) / 100 if step < 200 else (1 + math.cos(math.pi * (step - 200) / 1800)) / 2)
        assert (Schedule.of_head(settings)(step), Schedule.of_body(settings)(step)) == pytest.approx((fusion, blocks))


def test_a_teacher_learns_its_labels_and_reloads(teacher):
    dark, bright = outputs(loaded(teacher), BODIES[:2])
    assert dark.mean() < 0.35 < 0.65 < bright.mean()
    assert check_reload(teacher, "fp32") < 1e-4


def test_a_flow_checkpoint_names_its_parameters_as_format_1_does(teacher):
    with safe_open(max(teacher.parent.glob("checkpoints/*")), "pt") as file:
        assert "parameter/model.stock.proj_out.weight" in file.keys()  # noqa: SIM118


def test_labels_captions_and_listings_give_the_same_rows(photos, tmp_path):
    def rows(folder):
        return sorted((row["input"]["prompt"], row["picture"]) for _, row in read_pictures(DataFile("", folder), 8, 3))

    captioned, listed = tmp_path / "captioned", shutil.copytree(photos, tmp_path / "listed")
    captioned.mkdir()
    lines = ["File Name;Text"]
    for path in photos.glob("*/*"):
        shutil.copy(path, captioned)
        (captioned / f"{path.stem}.txt").write_text(f"\ufeff{path.parent.name}\r\n")
        lines.append(f"{path.relative_to(photos)};{path.parent.name}")
    (listed / "metadata.csv").write_text("\n".join(lines))
    assert rows(captioned) == rows(listed) == rows(photos)
    (captioned / "03.PNG").write_bytes(b"not a picture")
    with pytest.raises(InputError, match="03.PNG: its picture does not open"):
        rows(captioned)
    (captioned / "00.txt").unlink()
    with pytest.raises(InputError, match="00.PNG: it has no prompt"):
        rows(captioned)


def test_unused_seeds_are_reported_in_a_users_prompts_and_not_in_the_teachers_own(teacher, tmp_path, caplog):
    (tmp_path / "prompts.csv").write_text("prompt,seed\ndark sky,1\nbright,2\n")
    for name, data, warnings in (("own", [], 0), ("users", [f"data.train={tmp_path}/prompts.csv"], 1)):
        prepare_run(load("fusion", [f"model.base={teacher}", *data, f"out={tmp_path / name}"]))
        assert caplog.text.count("not used: seed") == warnings


def test_fusion_learns_while_its_blocks_wait_and_logs_the_published_fields(start_loop, teacher, prompts, tmp_path):
    settings = f"model.base={teacher}", prompts, "fusion.seeds=32", "train.steps=50", "train.delay=0.1"
    loop = start_loop(tmp_path, *settings, recipe="fusion")
    initial = loop._hashes()
    loop.train({"worker": "w"}, pause_at=5)
    assert [initial[name] == digest for name, digest in loop._hashes().items()] == [True, False, True]
    start_loop(tmp_path, *settings, recipe="fusion").train({"worker": "x"})
    run = RunFolder(str(tmp_path))
    row, metrics = run.read_log("metrics.jsonl")[-1], run.read("result.json")["metrics"]
    assert {"avg_micro_time_s", "epoch", "grad_norm_max", "lr_blocks", "lr_fusion", "peak_memory_gib"} < set(row)
    assert row["loss"] == pytest.approx(row["flow_mse"] + 0.1 * row["hidden_mse"])
    assert metrics["loss"] < 0.8 * metrics["before"]["loss"]
    assert (audit(run).problems, check_reload(tmp_path / "model", "fp32") < 1e-4) == ([], True)
    report = evaluation.evaluate(str(tmp_path / "model"), load(None, ["engine.threads=1"])).data
    assert {row["method"] for row in report["methods"]} > {"teacher", "fewer steps", "predictor", "reuse", "taylor 2"}
    assert report["metrics"]["error_against_taylor"] < 1


@pytest.mark.parametrize("change", ["train.micro_batch_size=2", "train.rematerialize=true", "fusion.store=false"])
def test_how_a_fusion_batch_is_computed_does_not_change_its_gradient(start_loop, teacher, prompts, tmp_path, change):
    settings = f"model.base={teacher}", prompts
    plain, other = (
        start_loop(tmp_path / name, *settings, *more, recipe="fusion") for name, *more in ("a", ("b", change))
    )
    assert tiny.relative_error(gradient(other), gradient(plain)) < 1e-5
    assert other.parallel.rematerialized == ("remat" in change)


def test_with_every_step_full_the_output_is_the_plain_pipelines(start_loop, pretrained, prompts, tmp_path, monkeypatch):
    loop = start_loop(tmp_path, f"model.base={pretrained}", prompts, *SAMPLING, "fusion.blocks=2", recipe="fusion")
    model, hf_model = (
        loop.recipe.model,
        diffusers.DiffusionPipeline.from_pretrained(pretrained, **dict(absent(pretrained))),
    )
    options = {"height": 32, "width": 32, "num_inference_steps": 4, "guidance_scale": 3, "output_type": "np"}
    expected = hf_model("bright", generator=torch.Generator().manual_seed(1), **options, **model.family.options)[0]
    batch = [model.encode(BODIES[1])]
    assert np.abs(model.draw(batch, 4, None).numpy().ravel() - expected.ravel()).max() < 1e-6  # a last bit on some CPUs
    assert torch.equal(model.outputs(batch)[0], model.draw(batch, 4, predictor.EXTRAPOLATION)[0])

    loop.train({"worker": "w"})
    assert check_reload(tmp_path / "model", "fp32") < 1e-4
    assert not torch.equal(model.outputs(batch)[0], model.draw(batch, 4, predictor.EXTRAPOLATION)[0])
    compute = trajectories.compute  # it fails without a predictor, so none of the teacher's is computed again
    monkeypatch.setattr(trajectories, "compute", lambda model, bodies, student: compute(model, bodies, student))
    loop.step()

    export = Export(open_source(tmp_path / "model"), "image", Samples(BODIES, BODIES[:2]))
    assert export.to_fp4(tmp_path / "fp4", QuantSettings(calibration_tokens=16)).fidelity.psnr > 20
    fp4 = loaded(tmp_path / "fp4")
    assert (fp4.predictor is not None, any("FP4" in kernel for kernel in kernels_in(fp4.hf_model))) == (True, True)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_taylor_extrapolation_is_the_polynomial_through_uneven_steps(order):
    steps, (before, after) = [0, 2, 7], torch.randn(2, 3, 5, dtype=torch.float64)
    kept, call = list(map(skipping.Kept, steps, before, after)), BlockCall(torch.ones(5, dtype=torch.float64), (), {})
    for residual, values in ((False, after), (True, after - before)):
        fitted = np.polyval(np.polyfit(steps[-order - 1 :], values[-order - 1 :], order), 9)
        assert skipping.taylor(order, residual)(call, kept, 9).numpy() == pytest.approx(fitted + residual)


def test_the_full_steps_go_where_the_error_is_least():
    wanted = 0, 1, 3, 14
    assert skipping.best_steps(16, 4, lambda steps: np.square(np.subtract(steps, wanted)).sum()) == wanted


def test_a_predictor_is_trained_on_the_states_that_it_meets_itself(start_loop, teacher, prompts, tmp_path):
    loop, met = start_loop(tmp_path, f"model.base={teacher}", prompts, "fusion.full_every=2", recipe="fusion"), []
    model, [row] = loop.recipe.model, loop.rows["train"].read([0])
    torch.nn.init.normal_(model.predictor.fusion["project"].weight, std=0.1)
    with model.hf_model.register_forward_pre_hook(lambda _, __, x: met.append(x["hidden_states"]), with_kwargs=True):
        model.outputs([model.encode(row["input"])])
    batches, [taught] = loop.recipe._examples([row]), trajectories.compute(model, [row["input"]])
    trained_on = sorted(x.sum().item() for batch in batches for x in batch["hidden_states"])
    skipped = [step for step in range(4) if step not in model.sampling.schedule]
    assert trained_on == sorted(met[step].sum().item() for step in skipped)
    assert trained_on != sorted(taught["hidden_states"][step].sum().item() for step in skipped)


def test_the_command_of_an_earlier_run_resumes_it_with_the_predictor_of_that_time(teacher, prompts, monkeypatch):
    settings = load("fusion", [f"model.base={teacher}", prompts, "train.steps=2", "fusion.seeds=4"])
    with monkeypatch.context() as earlier:
        earlier.setattr("train.run.folder.FORMAT_VERSION", 1)
        run = prepare_run(settings)
    assert (prepare_run(settings).location, run.read_plan()["settings"]["train.lr"]) == (run.location, 1e-3)
    Loop(run, Plan.from_json(run.read_plan()), Path(run.location, "data"), CpuBackend()).train({"worker": "w"})
    model = loaded(run.location)
    assert (model.predictor.extrapolates, list(model.sampling.schedule)) == (False, [0])


def absent(folder):
    index = json.loads((folder / "model_index.json").read_text())
    return ((name, None) for name, value in index.items() if value == [None, None])


def test_an_adapter_on_a_pretrained_pipeline_merges_into_a_plain_folder(start_loop, pretrained, photos, tmp_path):
    settings = f"model.base={pretrained}", f"data.train={photos}", "model.full=false", "train.lr=1e-2", *SAMPLING
    start_loop(tmp_path, *settings, recipe="flow").train({"worker": "w"})
    assert check_reload(tmp_path / "model", "fp32") < 1e-4
    Export(open_source(tmp_path / "model"), "image", Samples(BODIES, BODIES)).to_bf16(merged := tmp_path / "merged")
    shutil.copy(merged / "sampling.json", untuned := shutil.copytree(pretrained, tmp_path / "untuned"))
    tuned, near, far = (outputs(loaded(folder), BODIES[:2]) for folder in (tmp_path / "model", merged, untuned))
    assert PictureFidelity.of(tuned, near).mse < PictureFidelity.of(tuned, far).mse / 10
    hf_model = diffusers.DiffusionPipeline.from_pretrained(merged, **dict(absent(merged)))
    assert (type(hf_model), kind_of(open_source(untuned), None)) == (type(loaded(merged).pipeline), "image")


def test_a_pipeline_that_names_other_code_is_refused(pretrained, tmp_path):
    folder = shutil.copytree(pretrained, tmp_path / "copy")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["my_module", "Vae"]}))
    with pytest.raises(InputError, match="does not load: vae, from my_module"):
        loaded(folder)


def test_the_gate_can_refuse_an_image_model(teacher, tmp_path):
    with pytest.raises(CheckError, match=r"PSNR < quant.min_psnr=90.*keep_dense=\[blocks"):
        Export(open_source(teacher), "image", Samples(BODIES, BODIES)).to_fp4(
            tmp_path / "a", QuantSettings("nearest", min_psnr=90)
        )


def test_the_openai_client_draws_by_seed_and_gets_its_own_errors(teacher):
    def draw(**options):
        reply = client.images.generate(**{"model": "sky", "prompt": "dark sky"} | options)
        return [np.array(Image.open(io.BytesIO(base64.b64decode(item.b64_json))), int) for item in reply.data]

    with Gateway(teacher).serving() as gateway:
        id, client = gateway.add("sky"), openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="any")
        first, second = draw(n=2, size="8x8", response_format="b64_json", extra_body={"seed": 5})
        assert np.abs(second - draw(extra_body={"seed": 6})[0]).max() <= 1 < np.abs(second - first).max()
        for name, value in {
            "size": "1024x1024",
            "n": 11,
            "style": "vivid",
            "response_format": "url",
            "prompt": " ",
        }.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                draw(**{name: value})
            assert refusal.value.param == name
        with pytest.raises(openai.NotFoundError, match="deployed: sky"):
            draw(model="other")
        assert gateway.http.post("/v1/systemone", json=tiny.REQUESTS[0] | {"model": "sky"}).status_code == 400
        target = Target(gateway.url, "image", [id], json.dumps(BODIES[0]).encode(), "")
        assert summarise(run_locust(target, StressSettings(rate=20, requests=3, warmup=0))).errors == {}
