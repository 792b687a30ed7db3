"""After an upgrade of Ray, transformers or PEFT, a failure here names the private API that has moved."""

import inspect
import re
import tomllib
from pkgutil import resolve_name

import peft
import pytest
import ray
import torch
import transformers
from packaging.requirements import Requirement
from packaging.version import Version

from modeling.private import peft_api, transformers_api
from seatrial.__main__ import PACKAGES, ROOT
from serve import ray_api
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("ray._private.parameter:RayParams", ["dashboard_agent_listen_port"]),
        ("ray._private.state:state.get_max_resources_from_cluster_config", []),
        ("ray.serve.config:RequestRouterConfig._serialize_request_router_cls", []),
        ("ray.serve:delete", ["_blocking"]),
        ("ray.serve.handle:DeploymentBroadcastResponse._fetch_replica_results_async", []),
        ("transformers:JevForDecision.checkpoint_config", []),
        ("transformers.decision.template_utils:label_token_ids", ["tokenizer"]),
        ("transformers.core_model_loading:revert_weight_conversion", ["model", "state_dict"]),
        ("transformers.models.llama4.modeling_llama4:Llama4TextExperts.forward", ["hidden_states"]),
        ("transformers.masking_utils:create_causal_mask", ["config", "attention_mask", "position_ids"]),
        ("transformers.models.llama.modeling_llama:LlamaDecoderLayer", ["config", "layer_idx"]),
        ("transformers.cli.serving.utils:get_response_template", ["processor", "config"]),
        ("transformers.utils.chat_parsing:ResponseParser", ["response_template", "prefix", "tools"]),
        ("transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule", []),
        ("peft.tuners.lora:Linear", ["base_layer"]),
    ],
)
def test_a_private_function_is_there_with_its_parameters(name, parameters):
    assert set(parameters) <= inspect.signature(resolve_name(name)).parameters.keys()


@pytest.mark.parametrize(
    ("module", "word"),
    [
        ("ray._private.worker", '"_temp_dir"'),
        ("ray._common.constants", "__internal_head__"),
        ("ray._private.runtime_env.constants", f'"{ray_api.JOB_CONFIG}"'),
        ("ray.serve.api", "__serve_build_asgi_app__"),
        ("ray.serve._private.deployment_state", "A replica failed to start"),
        ("transformers.integrations.moe", "self._apply_gate("),
        ("transformers.integrations.moe", "self._apply_post_expert_norm("),
        ("transformers.configuration_utils", "def _attn_implementation("),
        ("transformers.configuration_utils", "def _experts_implementation("),
    ],
)
def test_a_library_still_reads_a_private_name(module, word):
    assert word in inspect.getsource(resolve_name(module))


def test_transformers_still_loads_a_decision_model_past_its_mixin_and_lists_tied_weights():
    assert "output_loading_info" in inspect.getsource(transformers_api.decision_model_loader().from_pretrained)
    assert tiny.model().all_tied_weights_keys == {"lm_head.weight": "model.embed_tokens.weight"}


def test_our_forward_pass_of_a_lora_layer_is_pefts():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_dropout=0.5)
    adapted, x = peft.get_peft_model(tiny.model(), config).eval(), torch.randn(2, 3, 64)
    layer = adapted.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")
    expected = layer(x)
    peft_api.with_fast_lora(adapted)
    assert "forward" in vars(layer)
    torch.testing.assert_close(layer(x), expected)
    peft_api.set_dropout(adapted, True)
    assert not torch.allclose(layer(x), expected)
    assert type(peft_api.without_lora(layer)) is torch.nn.Linear


def test_no_other_file_reaches_into_those_libraries():
    private = re.compile(
        r"\bray(\.\w+)*\._\w|peft\.tuners|transformers\.(models|decision)\.|_(attn|experts)_implementation"
    )
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    found = {path.name for path in files if private.search(path.read_text())}
    assert found == {"ray_api.py", "transformers_api.py", "peft_api.py"}


@pytest.mark.parametrize("library", [ray, peft, transformers], ids=lambda module: module.__name__)
def test_a_library_with_private_apis_is_capped_at_its_tested_minor_version(library):
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [requirement.specifier for requirement in requirements if requirement.name == library.__name__]
    tested = Version(library.__version__)
    assert (tested in allowed, f"{tested.major}.{tested.minor + 1}" in allowed) == (True, False)
