"""The `rl` recipe: its objective, its two schedules, its profiles and its rewards."""

import itertools
import math
import random

import pytest
import torch
import transformers

from conf.errors import CheckError, InputError
from conf.load import flatten, load
from conf.schema import QuantSettings, RlSettings
from modeling.export.reload import check_reload
from modeling.export.writer import Export
from modeling.folder.source import open_source
from modeling.kinds.chat.measures import last_number
from modeling.kinds.chat.render import Turn
from modeling.kinds.samples import read_samples
from tests.support import tiny
from train.recipes.rl.objective import advantages, loop_weights, objective
from train.run.audit import audit

WORKER = {"worker": "w"}
PROFILES = "rl-baseline", "rl-baseline-remat", "rl-prefix", "rl-prefix-remat"
SMALL = "train.batch_size=2", "rl.group=4", "rl.max_tokens=5", "rl.wave_tokens=12"


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("ouro"), "ouro")


@pytest.fixture
def task(tmp_path):
    """Settings for a few prompts, with a reward that a random model can earn."""
    (tmp_path / "reward.py").write_text(
        "def length(reply, row):\n    print('noise')\n    return len(reply) * row['sign']\n"
    )
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Case {n}", "sign": 1} for n in range(8)])
    return f"data.train={rows}", f"rl.reward={tmp_path}/reward.py:length", *SMALL


def groups():
    """Prompts that share a start, and replies of unequal lengths, one of them a single token."""
    draw = random.Random(0)

    def tokens(count):
        return tuple(draw.randrange(2, 9) for _ in range(count))

    prompts = [(0, 5, 6, *tokens(size)) for size in (70, 2)]
    return [
        {"turns": [Turn(p + tokens(size), len(p)) for size in (6, 1, 1, 9, 3)], "rewards": [0, 1, 0.5, 0, 2]}
        for p in prompts
    ]


def gradient(loop):
    torch.manual_seed(0)
    for parameter in loop.state.parameters.values():  # away from the initial policy, so that the KL term counts
        parameter.data += 0.02 * torch.randn_like(parameter)
    terms, _ = loop.parallel.backward(groups())
    return terms["loss"], torch.cat([p.grad.flatten() for p in loop.state.parameters.values()])


@pytest.mark.parametrize(("loops", "full"), [(1, False), (4, False), (4, True)])
def test_prefix_and_baseline_gradients_agree(start_loop, tmp_path, base, looped, task, loops, full):
    common = *task, f"model.base={base if loops == 1 else looped}", f"model.full={full}", "rl.beta=0.5"
    common += "rl.loop_weights=exit", "rl.reward=exact"
    common += (f"data.train={tiny.write_rows(tmp_path / 'a.jsonl', [{'prompt': 'a', 'answer': 'b'}] * 4)}",)
    loss, expected = gradient(start_loop(tmp_path / "plain", *common, "rl.wave_tokens=9999", recipe="rl-baseline"))
    for profile, wave in itertools.product(PROFILES, (1, 8, 9999)):
        loop = start_loop(tmp_path / f"{profile}{wave}", *common, f"rl.wave_tokens={wave}", recipe=profile)
        found_loss, found = gradient(loop)
        assert (tiny.relative_error(found, expected) < 1e-5, found_loss) == (True, pytest.approx(loss, rel=1e-5))
        assert loop.parallel.rematerialized == profile.endswith("remat")
        assert (loop.recipe.tokens <= 2 * (73 + 2 + 2 * 15)) == ("prefix" in profile)  # each policy: a prompt once


def test_memory_held_for_the_backward_pass_does_not_grow_with_the_group(start_loop, tmp_path, task):
    recipe, held = start_loop(tmp_path / "run", *task, recipe="rl").recipe, []

    class Saved:
        live = peak = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Saved.live += tensor.nbytes
            Saved.peak = max(Saved.peak, Saved.live)

        def __del__(self):
            Saved.live -= self.tensor.nbytes

    for size in (8, 64):
        turns = [Turn((0,) * 20 + (index + 2,) * 6, 20) for index in range(size)]
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            recipe([{"turns": turns, "rewards": list(range(size))}])["loss"].backward()
        held.append(Saved.peak)
    assert held[1] == held[0] > 0


def test_the_loss_of_a_case_worked_by_hand():
    found = torch.tensor([[0.25, 0.5], [0.5, 0.125]]).log()  # two tokens, two loops
    weights = loop_weights(RlSettings(loop_weights="progressive", alpha=1), None, torch.zeros(2, 2, 1))
    terms = objective(found, weights, torch.tensor([1.0, -1.0]), torch.tensor([0.25, 0.25]).log(), 0.001)
    # In units of ln 2, the policy terms are (2/3 + 2/3) - (1/3 + 6/3). The ratios to the initial policy are 1/2 and 2.
    kl = (0.5 + math.log(2) - 1) + (2 - math.log(2) - 1)
    assert terms["loss"].item() == pytest.approx(-math.log(2) + 0.001 * kl)
    assert advantages([0, 2]) == pytest.approx([-1, 1], abs=1e-5)
    assert advantages([0.1] * 3) == [0, 0, 0]


def test_a_looped_model_is_its_layers_again_and_again_under_the_published_names(looped):
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(looped, dtype=torch.float32)
    names = {name.removeprefix("model.layers.0.").removesuffix(".weight") for name in hf_model.state_dict()}
    assert {"input_layernorm_2", "post_attention_layernorm_2", "model.early_exit_gate.bias", "lm_head"} <= names
    decoder, tokens = hf_model.model, torch.tensor([[3, 4, 5, 6]])
    hidden, states = decoder.embed_tokens(tokens), decoder(tokens).loop_states
    rotation = decoder.rotary_emb(hidden, torch.arange(4)[None])
    for found in states:
        for layer in decoder.layers:
            hidden = hidden + layer.input_layernorm_2(layer.self_attn(layer.input_layernorm(hidden), rotation)[0])
            hidden = hidden + layer.post_attention_layernorm_2(layer.mlp(layer.post_attention_layernorm(hidden)))
        torch.testing.assert_close(found, hidden := decoder.norm(hidden))
    torch.nn.init.zeros_(decoder.early_exit_gate.weight)
    assert decoder.exit_distribution(torch.stack(states, 2)[0]).tolist() == [[0.5, 0.25, 0.125, 0.125]] * 4


def test_the_profiles_differ_in_schedule_and_rematerialisation_alone():
    settings = [flatten(load(profile)) for profile in PROFILES]
    switches = [(values.pop("train.schedule"), values.pop("train.rematerialize")) for values in settings]
    assert switches == list(itertools.product(("plain", "prefix"), (False, True)))
    assert all(values == settings[0] for values in settings)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_resumes_exactly_and_passes_only_its_own_audit(start_loop, tmp_path, looped, task, profile):
    def start(name):
        return start_loop(tmp_path / name, *task, f"model.base={looped}", "train.steps=3", recipe=profile)

    (straight := start("straight")).train(WORKER)
    start("resumed").train(WORKER, pause_at=2)
    (resumed := start("resumed")).train(WORKER)
    assert resumed.run.read("result.json")["hashes"] == straight.run.read("result.json")["hashes"]
    assert [other for other in PROFILES if not audit(resumed.run, load(other)).problems] == [profile]


def test_a_looped_model_learns_and_goes_into_fp4(start_loop, tmp_path, looped, task):
    settings = f"model.base={looped}", "model.full=true", "train.steps=30", "train.lr=6e-3", "rl.group=8"
    (loop := start_loop(tmp_path / "run", *task, *settings, "rl.wave_tokens=999", recipe="rl")).train(WORKER)
    log = loop.run.read_log("metrics.jsonl")
    assert sum(row["reward"] for row in log[-5:]) > 1.3 * sum(row["reward"] for row in log[:5])
    assert [row["global_step"] for row in log if "validation_reward" in row] == [5, 10, 15, 20, 25, 30]
    folder = tmp_path / "run/model"
    assert check_reload(folder, "fp32") < 1e-4
    export = Export(open_source(folder), "chat", read_samples(folder, "chat"))
    assert export.to_fp4(tmp_path / "fp4", QuantSettings(min_agreement=0)).fidelity.kl < 0.3


def test_equal_rewards_give_a_finite_step(start_loop, tmp_path):
    step = start_loop(tmp_path / "run", *SMALL, "rl.reward=exact", recipe="rl").step()
    assert (step.notes["reward"], step.grad_norm, step.terms["loss"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError.*line 5"),
        ("time.sleep(99)", "longer than 2 s"),
        ("os._exit(1)", "ended its"),
        ("math.nan", "returned nan"),
    ],
)
def test_a_broken_reward_function_leaves_a_checkpoint_to_resume_from(start_loop, tmp_path, task, fault, message):
    (path := tmp_path / "reward.py").write_text(
        "import itertools, math, os, time\ncalls = itertools.count()\n\n"
        f"def length(reply, row):\n    return {fault} if next(calls) > 20 else len(reply)\n"
    )
    with pytest.raises(CheckError, match=f"{message}.*resumes at step 2"):
        start_loop(tmp_path / "run", *task, "rl.reward_timeout_s=2", recipe="rl").train(WORKER)
    path.write_text("def length(reply, row):\n    return len(reply)\n")
    (loop := start_loop(tmp_path / "run", *task, recipe="rl")).train(WORKER)
    assert (audit(loop.run).problems, loop.run.read_log("workers.jsonl")[-1]["resumed_from"]) == ([], 2)


def test_a_reward_that_cannot_work_is_refused_before_training(start_loop, tmp_path, base, task):
    for reward, problem in [
        (f"{tmp_path}/reward.py:width", "width"),
        (base, "no reward model"),
        ("numeric", "`answer`"),
    ]:
        with pytest.raises(InputError, match=problem):
            start_loop(tmp_path / "run", *task, f"rl.reward={reward}", recipe="rl")


def test_a_reward_model_rates_a_group(start_loop, tmp_path, task):
    loop = start_loop(tmp_path / "run", *task, f"rl.reward={tiny.save_classifier(tmp_path / 'rater', 1)}", recipe="rl")
    assert loop.step().grad_norm > 0


def test_a_numeric_match_reads_the_last_number():
    texts = {"3 + 4 = 7.": "7", "It is 1,234.50!": "1234.5", "10-3": "3", "x = -2": "-2", "so .5": "0.5", "1,2": "2"}
    assert {text: last_number(text) for text in texts} == {t: last_number(n) for t, n in texts.items()}
    assert (last_number("-2"), last_number("none")) == (-2, None)
