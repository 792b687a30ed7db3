"""Tiny real models, built from a config, and the requests that the tests ask them."""

import copy
import functools
import json
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

from modeling.families import looped

looped.register()

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 1200
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
FAMILIES = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "mistral": SHAPE | {"sliding_window": 5},
    "qwen2": SHAPE,
    "qwen3": SHAPE,
    "qwen3_5_text": SHAPE
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3_text": SHAPE | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "ouro": SHAPE | {"total_ut_steps": 4},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 1024},
    "gpt_neox": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
}
OTHERS = {  # for a few tests each; `tests/families` has them all
    "qwen3_moe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "hyperclovax": SHAPE | {"logits_scaling": 0.25},
    "gemma2": SHAPE | {"final_logit_softcapping": 1.0},
    "bert": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
}

# Model-written, like the sample, but from so few sentences that a tiny model can learn them.
TICKETS = [json.loads(line) for line in Path(__file__).with_name("tickets.jsonl").read_text().splitlines()]
REQUESTS = [{"state": row["state"], "questions": row["questions"]} for row in TICKETS]


def tokenizer():
    return copy.deepcopy(_tokenizer())


@functools.cache
def _tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 10,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([*map(json.dumps, REQUESTS), *["Yes", "No"] * 500], trainer)
    # It adds a first token of its own, as the template does: the model must still see only one.
    core.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.08}
    config = transformers.AutoConfig.for_model(family, **(FAMILIES | OTHERS)[family] | tokens | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder: Path, family="llama", dtype=torch.bfloat16, **changes) -> Path:
    model(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_adapter(folder: Path, base: Path, seed=0) -> Path:
    """As PEFT itself writes one, and far enough from zero to change the replies."""
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=16)
    peft.get_peft_model(hf_model, config).save_pretrained(folder)
    return folder


def save_classifier(folder: Path, labels=2) -> Path:
    torch.manual_seed(0)
    shape = {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 48}
    config = transformers.DistilBertConfig(vocab_size=VOCABULARY, num_labels=labels, initializer_range=0.3, **shape)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_encoder(folder: Path, family="bert") -> Path:
    """As the published ones are saved: with the head of their pre-training, and no pooler."""
    torch.manual_seed(0)
    tokens = dict.fromkeys(("bos_token_id", "cls_token_id"), 0) | dict.fromkeys(("eos_token_id", "sep_token_id"), 1)
    shape = OTHERS["bert"] | tokens | {"pad_token_id": 1, "vocab_size": VOCABULARY, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(family, **shape, initializer_range=0.08)
    transformers.AutoModelForMaskedLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_rows(path: Path, rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
