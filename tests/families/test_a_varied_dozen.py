import pytest

from tests.families.walk import Outcome, walk

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

DOZEN = {
    "bert": "",  # its head has layers of its own
    "deepseek_v3": "experts in FP4",  # latent attention, and shared experts
    "falcon": "",  # its linear layers are a subclass
    "gemma3": "",  # multimodal, and renamed in checkpoints
    "gpt_oss": "experts in FP4",  # transposed and interleaved, with biases
    "hyperclovax": "",  # it multiplies its logits
    "jamba": "experts in FP4",  # attention between Mamba layers
    "mamba": "",
    "minicpm3": "",  # it scales its states before the output layer
    "mixtral": "experts in FP4",  # under other names in checkpoints
    "opt": "",  # its head calls its decoder past the model between them
    "qwen3_moe": "experts in FP4",
}


@pytest.mark.parametrize("family", DOZEN)
def test_a_family_trains_exports_quantises_reloads_and_generates(tmp_path, family):
    assert walk(family, tmp_path) == Outcome("passed", DOZEN[family])
