"""Tiny random models of today's families, with the built-in tokenizer: `build(name, folder)` for each in FAMILIES."""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from coati.embedded.tokenizer import built_in_tokenizer

TOKENS = len(built_in_tokenizer())
PLAIN = {
    "vocab_size": TOKENS + 8,  # as in real models, some rows have no token; those that stand for images are here
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # large enough for positions and windows to matter
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
HEADS = PLAIN | {"head_dim": 16}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROPE_3D = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
QWEN3_5 = PLAIN | DELTA_NET | {"head_dim": 32, "rope_parameters": ROPE_3D | {"mrope_interleaved": True}}
GEMMA = HEADS | WINDOW | {"query_pre_attn_scalar": 12}
PER_LAYER = {"vocab_size_per_layer_input": PLAIN["vocab_size"], "hidden_size_per_layer_input": 8}
GEMMA4 = HEADS | WINDOW | PER_LAYER | {"global_head_dim": 16, "final_logit_softcapping": 30.0}
SCALES = {"logits_scaling": 4.0, "embedding_multiplier": 6.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def _wrapper(text, vision, *placeholders, **more):
    ids = {name: TOKENS + index for index, name in enumerate(placeholders)}
    return {"text_config": text, "vision_config": vision, **ids, **more}


# name: (model type, config). Those that end in _mm are multimodal.
FAMILIES = {
    "llama": ("llama", HEADS),
    "qwen2": ("qwen2", PLAIN),
    "qwen3": ("qwen3", HEADS),
    "qwen3_moe": ("qwen3_moe", HEADS | EXPERTS | {"num_experts": 4}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_mm": (
        "qwen3_5",
        _wrapper(
            QWEN3_5,
            QWEN_TOWER | {"num_position_embeddings": 16},
            *("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
        ),
    ),
    "qwen3_next": (
        "qwen3_next",
        HEADS | DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    ),
    "gemma2": ("gemma2", GEMMA),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma3_mm": (
        "gemma3",
        _wrapper(GEMMA, PATCHES, "image_token_index", "boi_token_index", "eoi_token_index", mm_tokens_per_image=4),
    ),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "gemma4_mm": (
        "gemma4",
        _wrapper(
            GEMMA4,
            TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
            *("image_token_id", "video_token_id", "audio_token_id"),
            audio_config=None,
        ),
    ),
    "mistral": ("mistral", HEADS | {"sliding_window": 6}),
    "gpt_oss": (
        "gpt_oss",
        HEADS | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "phi3": ("phi3", PLAIN | {"original_max_position_embeddings": 512}),
    "olmo3": ("olmo3", PLAIN | WINDOW),
    "deepseek_v3": ("deepseek_v3", PLAIN | GROUPED_EXPERTS | LATENT | {"num_key_value_heads": 4}),
    "granite": ("granite", PLAIN | SCALES),
    "lfm2": ("lfm2", PLAIN | {"layer_types": ["conv", "full_attention"]}),
    "smollm3": ("smollm3", PLAIN | {"no_rope_layers": [1, 0]}),
    "glm4_moe": ("glm4_moe", HEADS | GROUPED_EXPERTS),
}
# Wrappers that transformers does not list as causal language models. `build` takes these too.
OTHER_WRAPPERS = {
    "mistral3_mm": (
        "mistral3",
        _wrapper(
            HEADS | {"model_type": "mistral"}, PATCHES | {"model_type": "pixtral", "head_dim": 8}, "image_token_index"
        ),
    ),
    "smolvlm_mm": ("idefics3", _wrapper(HEADS | {"model_type": "llama"}, PATCHES, "image_token_id", pad_token_id=1)),
}


def auto_class(name):
    return AutoModelForImageTextToText if name.endswith("_mm") else AutoModelForCausalLM


def build(name, folder, **changes):
    """Save the model in bf16, as such models are published. `changes` go to the text model's config."""
    model_type, settings = copy.deepcopy((FAMILIES | OTHER_WRAPPERS)[name])
    settings.get("text_config", settings).update(changes)
    torch.manual_seed(0)
    auto_class(name).from_config(AutoConfig.for_model(model_type, **settings)).bfloat16().save_pretrained(folder)
    built_in_tokenizer().save_pretrained(folder)
    return folder


def plain(name, folder):
    """The language model in `folder`, as plain transformers loads it in fp32. No weight may be missing or left over."""
    model, report = auto_class(name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), report
    return with_its_cap(model)


def with_its_cap(model):
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default of some versions leaves the cap out
    return model.eval()


def is_padded(name):
    """Whether the family takes the plain route with this version of transformers, as docs/models.md says."""
    return name == "lfm2" and transformers.__version__.startswith("5.17.")
