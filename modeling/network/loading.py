"""Loads a transformers model, dense or FP4, and makes it ready to compute on a device."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from conf.errors import InputError, shortage
from conf.schema import EngineSettings
from modeling.backends import machine
from modeling.backends.base import Backend
from modeling.backends.cpu.backend import CpuBackend
from modeling.families import looped
from modeling.families.encoders import is_encoder, read_as_decoder
from modeling.families.table import takes_trees
from modeling.folder.source import Source
from modeling.network import adapter, experts, fp4
from modeling.network.backbone import Backbone
from modeling.private.transformers_api import decision_model_loader, drop_named_kernels, published_decision_configs
from quant import checkpoint
from quant.layers import StoredFP4, blocks, decoder_of, linears
from quant.swap import to_kernels

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()  # it would warn of a new head, and we check for missing tensors ourselves
looped.register()

POOLER = "pooler.dense.weight", "pooler.dense.bias"


@dataclass(frozen=True)
class Network:
    hf_model: PreTrainedModel  # the transformers model, with its own head
    backbone: Backbone
    is_plain: bool = False  # it computes with its library's own code alone


def load_tokenizer(source: Source) -> TokenizersBackend:
    """Loads the tokenizer. The family decides its class too, and an adapter's folder does not name the family."""
    try:
        config = _any_config(source) if source.folder != source.weights else None
        folder = source.folder_with("tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{source.folder} has no tokenizer that loads: {_first_line(error)}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{source.folder} has a {type(tokenizer).__name__}: give a tokenizer with a tokenizer.json.")
    return tokenizer


def _any_config(source: Source) -> PreTrainedConfig:
    try:
        published, _ = published_decision_configs(source.weights)
        return published or transformers.AutoConfig.from_pretrained(source.weights, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{source.weights}/config.json does not load: {_first_line(error)}") from None


def load_config(source: Source, classifier: bool = False) -> PreTrainedConfig:
    """Loads the config. A checkpoint with a published decision head next to its weights gives a JevConfig."""
    config = _any_config(source)
    if classifier and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{source.base} is a {config.model_type} model, which has no form as a sequence classifier.")
    if source.as_decoder or (source.adapter and adapter.task_in(source.adapter) == "CAUSAL_LM"):
        read_as_decoder(config)
    is_known = (
        config.model_type == "jev" or is_encoder(config) or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if not (classifier or is_known):
        raise InputError(f"{source.base} is a {config.model_type} model: name a causal language model or an encoder.")
    drop_named_kernels(config)
    return config


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the model with its parameters on the meta device."""
    vars(config).pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        if config.model_type == "jev":
            return transformers.JevForDecision(config)
        return auto_class(config).from_config(config)


def auto_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    return transformers.AutoModel if is_encoder(config) else transformers.AutoModelForCausalLM


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load_weights(source: Source, classifier: bool = False, expand: bool = False) -> PreTrainedModel:
    """Loads the frozen model as it is stored, on the CPU and without its adapter.

    As a `classifier`, a language model gets a new head with one output, for an adapter to fill.
    `expand` turns FP4 layers into dense ones.
    """
    config = load_config(source, classifier)
    CpuBackend().check_room(source.weights)
    # A decision head without a bias gets zeros, and nothing reads an encoder's pooler.
    loader, optional = auto_class(config), {"proj.bias", *(() if classifier else POOLER)}
    if classifier:
        loader = transformers.AutoModelForSequenceClassification
        if not is_classifier(config):
            config.num_labels, optional = 1, {"score.weight"}
    elif config.model_type == "jev":
        loader = decision_model_loader()

    def load(loader: type[PreTrainedModel], folder: Path | None, **options: object) -> PreTrainedModel:
        options |= {"use_safetensors": True, "trust_remote_code": False}
        # Seatrial reads generation_config.json itself. transformers refuses to save some that it has loaded.
        model, info = loader.from_pretrained(
            folder, output_loading_info=True, generation_config=GenerationConfig(), **options
        )
        if missing := sorted(set(info["missing_keys"]) - optional):
            raise InputError(f"{source.base} lacks {len(missing)} tensors, such as {missing[0]}.")
        with torch.no_grad():
            for name in set(info["missing_keys"]) & set(POOLER):
                model.get_parameter(name).zero_()  # or each load would draw other weights
        return model

    try:
        if not checkpoint.is_fp4(source.weights):
            model = load(loader, source.weights, config=config, dtype="auto")
        elif classifier:
            raise InputError(f"{source.base} is in FP4, and a reward model must be dense.")
        else:
            empty = empty_model(config)
            loader = loader if config.model_type == "jev" else type(empty)
            options = {"config": empty.config, "dtype": empty.config.dtype or torch.bfloat16}
            model = fp4.read(empty, source.weights, lambda x: load(loader, None, state_dict=x, **options), expand)
    except (SafetensorError, OSError, RuntimeError) as error:
        if shortage(error):
            raise
        raise InputError(f"The weights in {source.weights} do not load: {_first_line(error)}") from None
    if "score.weight" in optional:
        model.score = nn.Linear(model.score.in_features, 1, bias=False, dtype=torch.float32)
        nn.init.zeros_(model.score.weight)
    return model.requires_grad_(False).eval()


def place(decoder: nn.Module, backend: Backend, engine: EngineSettings, fuse: bool, skip_blocks: bool = False) -> None:
    """Moves `decoder` to the backend's device, and gives its linear layers that backend's kernels."""
    skipped = {part for block in blocks(decoder).values() for part in block.modules()} if skip_blocks else set()
    widen = backend.computes_in_fp32(engine)
    if not skip_blocks:
        if widen:  # or they would take twice the memory
            experts.split_all(decoder)
        dtype = torch.float32 if widen else next(decoder.parameters()).dtype
        for block in blocks(decoder).values():
            to_kernels(block, lambda layers: backend.linear(layers, engine, dtype), fuse=fuse)
        for name, layer in linears(decoder).items():
            if isinstance(layer, StoredFP4):  # outside the blocks
                decoder.set_submodule(name, backend.linear([layer], engine, dtype) or layer)
    for module in decoder.modules():
        if module in skipped:
            continue
        # A table of embeddings is large and only looked up, so its rows are widened as they come out.
        lookup = widen and isinstance(module, nn.Embedding)
        if lookup:
            module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
        for tensor in _own_tensors(module):
            wide = widen and not lookup and tensor.is_floating_point()
            tensor.data = tensor.data.to(backend.device, torch.float32 if wide else tensor.dtype)


def _own_tensors(module: nn.Module) -> Iterable[Tensor]:
    return *module.parameters(recurse=False), *module.buffers(recurse=False)


def place_unpacked(decoder: nn.Module, backend: Backend, engine: EngineSettings) -> None:
    """Moves `decoder` to the backend's device with its own layers, which an unusual adapter and the plain path need."""
    decoder.to(backend.device, torch.float32 if backend.computes_in_fp32(engine) else None)


def packs(source: Source) -> bool:
    """Returns whether the model's linear layers get the backend's kernels. If not, FP4 weights are expanded."""
    return not (source.is_plain or adapter.beyond_plain_lora(source.adapter))


def load_network(source: Source, backend: Backend, engine: EngineSettings, share_prefixes: bool = True) -> Network:
    """Loads the model with its adapter, for inference."""
    backend.check_room(source.weights)
    hf_model = load_weights(source, expand=not packs(source))
    return prepare(hf_model, source.adapter, backend, engine, share_prefixes, source.is_plain)


def prepare(
    hf_model: PreTrainedModel,
    adapter_folder: Path | None,
    backend: Backend,
    engine: EngineSettings,
    share_prefixes: bool = True,
    plain: bool = False,
) -> Network:
    """Moves the model to the backend. Its adapter is not merged, so the model is exactly the one trained."""
    decoder = decoder_of(hf_model)
    if not (plain or adapter.beyond_plain_lora(adapter_folder)):
        place(decoder, backend, engine, fuse=adapter_folder is None and takes_trees(decoder.config))
        return adapted(hf_model, adapter_folder, backend, engine, share_prefixes)
    if adapter_folder:
        adapter.attach(hf_model, adapter_folder)
    place_unpacked(decoder, backend, engine)
    if plain:
        return Network(hf_model, Backbone(decoder, backend, share_prefixes=False, pads=False), is_plain=True)
    return adapted(hf_model, None, backend, engine, share_prefixes)


def adapted(
    hf_model: PreTrainedModel,
    adapter_folder: Path | None,
    backend: Backend,
    engine: EngineSettings,
    share_prefixes: bool,
) -> Network:
    """Attaches the adapter to a model that is on its backend already, and turns the shortcuts on."""
    decoder = decoder_of(hf_model)
    if adapter_folder:
        adapter.attach(hf_model, adapter_folder)
    backbone = Backbone(decoder, backend, share_prefixes)
    backbone.accelerate(engine)
    machine.release_freed_memory()
    return Network(hf_model, backbone)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
