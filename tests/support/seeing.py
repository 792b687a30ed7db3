"""A tiny Qwen3.5 that can see, a Clef release around it, and pictures to ask about."""

import base64
import io
import json
import zlib

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from modeling.kinds.decision.clef import SCALARS, ClefHead
from tests.support import tiny

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
MERGES = [("Ċ", "Ċ"), (":", "Ġ"), ("{", '"'), ("}", "Ċ"), ("Ġ", "t"), ("h", "e"), (".", "Ċ"), ("O", "N"), ("?", "Ċ")]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEAD = {"hidden_size": 64, "width": 32, "routing_layers": 2, "layers": 2, "heads": 4, "feedforward": 48}


def tokenizer():
    merges = [*MERGES, ("Y", "e"), ("Ye", "s"), ("N", "o")]
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)


def _fill(module):
    """Draws each tensor from its name, so that stored outputs do not depend on how a library starts its weights."""
    for name, parameter in module.named_parameters():
        values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, parameter.shape)
        is_gain = "norm" in name and name.endswith("weight")
        parameter.data = torch.tensor(is_gain + 0.2 * values if parameter.numel() > 1 else 2.5 + values).float()
    return module


def save(folder, dtype=torch.bfloat16):
    (own := tokenizer()).save_pretrained(folder)
    start, pad, end = own.convert_tokens_to_ids(SPECIAL[2:])
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
    text = tiny.FAMILIES["qwen3_5_text"] | {"vocab_size": 320, "max_position_embeddings": 4096, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=vision | {"patch_size": 4, "num_position_embeddings": 16},
        vision_start_token_id=start,
        image_token_id=pad,
        vision_end_token_id=end,
    )
    _fill(transformers.Qwen3_5ForConditionalGeneration(config)).to(dtype).save_pretrained(folder)
    size = {"shortest_edge": 64, "longest_edge": 1 << 24}
    transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)
    return folder


def save_clef(folder):
    save(folder)
    tensors = _fill(ClefHead(HEAD, torch.empty(0))).bfloat16().state_dict()
    save_file(tensors | {name: tensors[name].reshape(()) for name in SCALARS}, folder / "joint_head.safetensors")
    (folder / "joint_head_config.json").write_text(json.dumps(HEAD))
    (folder / "joint_schema_model.py").write_text("raise SystemExit('The code in the folder was run.')")
    return folder


def picture(seed=0, size=(40, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def plain_inputs(folder, tokens, images):
    """Returns what the whole model takes in plain transformers. `tokens` has one pad token for each picture."""
    pad = tokenizer().convert_tokens_to_ids("<|image_pad|>")
    inputs = (
        dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
        if images
        else {}
    )
    counts = iter((inputs["image_grid_thw"].prod(-1) // 4).tolist() if images else [])
    ids = torch.tensor([[x for token in tokens for x in [token] * (next(counts) if token == pad else 1)]])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == pad).int()}
