"""Tiny model folders, written by plain transformers and made awkward on purpose."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from coati.embedded.tokenizer import built_in_tokenizer

CPU = torch.device("cpu")
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.5}
ENCODER = {"intermediate_size": 48, "hidden_dropout_prob": 0.5, "attention_probs_dropout_prob": 0.5}
CONFIGS = {
    "gpt2": {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5, "scale_attn_by_inverse_layer_idx": True},
    "bloom": {"hidden_dropout": 0.5, "attention_dropout": 0.5},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.5, "layerdrop": 0.5, "init_std": 0.2},
    "llama": GATED,
    "roberta": ENCODER,
    "deberta-v2": {**ENCODER, "pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    # These get the generic adapter.
    "qwen2": {**GATED, "max_position_embeddings": 400},  # takes the fast route
    "mistral": {**GATED, "sliding_window": 6},  # a window, which the fast route lacks
    "granite": {**GATED, "logits_scaling": 3.0},  # scales its logits after the head
    "mamba": {"state_size": 4},  # no attention at all
    "bert": ENCODER,
}
CAUSAL = ["gpt2", "bloom", "opt", "llama", "roberta", "qwen2", "mistral", "granite", "mamba"]
CLASSIFIERS = ["gpt2", "bloom", "opt", "llama", "roberta", "deberta-v2", "qwen2", "bert"]


class TinyModels:
    """Dropout of 0.5, weights large enough for positions to matter, and a generation config that bends sampling."""

    def __init__(self, root):
        self.root = root
        self.folders = {}

    def causal(self, family, **changes):
        return self._folder(AutoModelForCausalLM, family, {"is_decoder": True} if family == "roberta" else {}, changes)

    def classifier(self, family, **changes):
        return self._folder(AutoModelForSequenceClassification, family, {"num_labels": 1}, changes)

    def _folder(self, kind, family, extra, changes):
        key = (kind, family, repr(changes))
        if key not in self.folders:
            folder = self.folders[key] = self.root / f"{family}-{len(self.folders)}"
            tokenizer = built_in_tokenizer()
            if "pad_token_id" in changes:
                tokenizer.pad_token = changes["pad_token_id"] and tokenizer.eos_token
            stops = changes.pop("stops", None)
            sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": len(tokenizer)}
            if family not in ("bloom", "mamba"):
                sizes["max_position_embeddings"] = 130
            ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
            settings = {**sizes, **ids, "initializer_range": 0.2, **CONFIGS[family], **extra, **changes}
            torch.manual_seed(len(family))
            model = kind.from_config(AutoConfig.for_model(family, **settings))
            if model.can_generate():
                model.generation_config.update(do_sample=True, top_k=3, temperature=0.2, repetition_penalty=2.0)
                model.generation_config.eos_token_id = list(stops) if stops else 2
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return self.folders[key]


def plain_lm(folder):
    return _whole(AutoModelForCausalLM, folder)


def plain_classifier(folder):
    return _whole(AutoModelForSequenceClassification, folder)


def _whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), report
    return model.eval()


def never_drawn(model):
    """The placeholders of a multimodal model."""
    ids = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    return [token for token in ids if token is not None]


def plain_log_probs(model, row, temperature=None):
    """One row alone, through the model's own forward. A row with a temperature was sampled, without placeholders."""
    tokens = torch.tensor(row.tokens)
    logits = model(tokens[None]).logits[0]
    if temperature is not None:
        logits = logits.index_fill(1, tokens.new_tensor(never_drawn(model)), -torch.inf) / temperature
    log_probs = logits.log_softmax(-1)
    return torch.stack([log_probs[index - 1, tokens[index]] for index in row.trained])


def random_tokens(length, seed=0):
    return torch.randint(3, 400, (length,), generator=torch.Generator().manual_seed(seed * 1000 + length)).tolist()


def weight_gap(got, wanted, start):
    """The distance between two models' weights, as a share of how far training moved them."""
    got, wanted, start = (dict(model.named_parameters()) for model in (got, wanted, start))
    assert got.keys() == wanted.keys()
    error, moved = (
        sum((other[k] - wanted[k]).double().square().sum() for k in wanted).sqrt() for other in (got, start)
    )
    assert moved > 0
    return (error / moved).item()
