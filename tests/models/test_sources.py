"""A model is the same from its folder and from memory, and a change to either is noticed."""

import json
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from coati.deferred import load
from coati.embedded.tokenizer import built_in_tokenizer
from coati.errors import UserError
from coati.models import ActorNetwork, Source, Tuning, export, fingerprints
from coati.models.colossalchat import StateDictFile
from tests.support import families
from tests.support.models import CAUSAL, CLASSIFIERS, plain_lm, random_tokens

TOKENS = torch.tensor([random_tokens(12)])


@pytest.mark.parametrize("name", [*families.FAMILIES, *families.OTHER_WRAPPERS])
def test_a_loaded_model_equals_its_folder_as_a_language_model_and_under_a_new_head(tmp_path, name):
    model = families.plain(name, families.build(name, tmp_path))
    wanted = model(TOKENS).logits
    stored, loaded = (Source.of(given, None, "model") for given in (tmp_path, model.bfloat16()))
    assert stored.stop_tokens == loaded.stop_tokens
    for source in (stored, loaded):
        assert_close(families.with_its_cap(source.as_language_model().load())(TOKENS).logits, wanted, atol=0, rtol=0)
    first, second = (source.as_classifier(new_head=True).load() for source in (stored, loaded))
    assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert first(TOKENS).logits.shape == (1, 1)
    assert loaded.as_classifier(new_head=True).empty_model().state_dict().keys() == first.state_dict().keys()


def test_a_loaded_model_and_its_tokenizer_are_never_changed(tiny, tmp_path):
    folder = tiny.causal("gpt2", pad_token_id=None, stops=(2, 7))
    model, tokenizer = plain_lm(folder), AutoTokenizer.from_pretrained(folder)
    source = pickle.loads(pickle.dumps(Source.of(model, tokenizer, "model")))
    Source.of(model, tokenizer, "model").as_classifier(new_head=True).load()
    for each in (source, Source.of(model, tokenizer, "model")):
        network = ActorNetwork(each, Tuning())
        export(network, {name: weight + 1 for name, weight in network.named_parameters()}, tmp_path)
    assert_close(model.state_dict(), plain_lm(folder).state_dict(), atol=0, rtol=0)
    assert tokenizer.pad_token is None and model.config.resid_pdrop == 0.5
    exported = plain_lm(tmp_path)
    assert_close(exported.lm_head.weight, model.lm_head.weight + 1)
    assert exported.generation_config.eos_token_id == [2, 7] and exported.config.resid_pdrop == 0.5


def test_what_is_no_model_or_lacks_a_tokenizer_is_refused(tiny):
    config = plain_lm(tiny.causal("llama")).config
    config.name_or_path = ""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    for model, tokenizer, cause in [
        (torch.nn.Linear(2, 2), None, "not Linear"),
        (tiny.causal("llama"), "gpt2", "not str"),
        (AutoModelForCausalLM.from_config(config), None, "needs its tokenizer"),
        (empty, built_in_tokenizer(), "offloaded, sharded or empty"),
        ("/" + "x" * 5000, None, "no such folder"),
        ("a\0b", None, "no such folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            Source.of(model, tokenizer, "model")
    with pytest.raises(UserError, match="no such file"):
        StateDictFile("x" * 5000, "--model_path", 1)


def test_tokens_that_transformers_makes_up_resize_nothing(tiny):
    folders = [*map(tiny.causal, CAUSAL), *map(tiny.classifier, CLASSIFIERS)]
    sources = [Source.open(folder, "--pretrain") for folder in folders]
    assert any(len(source.tokenizer) > source.config.vocab_size for source in sources)
    assert {source.config.vocab_size for source in sources} == {len(built_in_tokenizer())}


def test_a_given_tokenizer_replaces_the_models_own(tiny):
    tokenizer = built_in_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    own, given = (Source.of(tiny.causal("llama"), each, "model") for each in (None, tokenizer))
    assert given.tokenizer.chat_template == "{{ messages }}" != own.tokenizer.chat_template
    assert given.fingerprint() != own.fingerprint()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer_config.json"])
def test_a_folder_keeps_its_fingerprint_when_it_moves_and_is_refused_when_it_changes(tiny, tmp_path, name, monkeypatch):
    monkeypatch.setattr(fingerprints, "_READ_WHOLE", 10_000)  # so that these weights count as large
    folder = shutil.copytree(tiny.causal("llama"), tmp_path / "copy")
    (folder / "metrics.jsonl").write_text("{}")
    source = Source.open(folder, "--pretrain")
    assert source.fingerprint() == Source.open(tiny.causal("llama"), "--pretrain").fingerprint()
    assert source.inputs() == [folder]
    load((loaded := source.load()).parameters(), "cpu")
    if name == "model.safetensors":
        weights = {key: weight.clone() for key, weight in load_file(folder / name).items()}
        weights["model.layers.1.self_attn.v_proj.weight"] += 1e-6
        save_file(weights, tmp_path / name, {"format": "pt"})
        with (folder / name).open("r+b") as file:  # in place, which a mapped tensor would show
            file.write((tmp_path / name).read_bytes())
    else:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"rms_norm_eps": 0.1}))
    assert Source.open(folder, "--pretrain").fingerprint() != source.fingerprint()
    with pytest.raises(UserError, match=f"pretrain {folder} has changed"):
        source.load()
    assert_close(loaded.state_dict(), plain_lm(tiny.causal("llama")).state_dict(), atol=0, rtol=0)


def test_one_changed_value_shows_in_a_large_state_dict_file(tmp_path):
    state, prints = {"large": torch.zeros(2**21), "small": torch.zeros(4), "last": torch.zeros(2**21)}, set()
    for value in (0, 0, 1):
        state["small"][2] = value
        torch.save(state, tmp_path / "actor.pt")
        prints.add(fingerprints.of_file(tmp_path / "actor.pt"))
    assert len(prints) == 2


def test_a_loaded_model_that_changes_afterwards_is_refused(tiny):
    model = plain_lm(tiny.causal("llama"))
    source = Source.of(model, None, "model")
    assert source.fingerprint() == Source.of(plain_lm(tiny.causal("llama")), None, "model").fingerprint()
    model.model.norm.weight.data += 1
    with pytest.raises(UserError, match="has changed"):
        source.load()


@pytest.fixture
def hub_cache(tiny, tmp_path, monkeypatch):
    """An offline hub with the model `org/tiny`, whose tag `old` is another commit than its `main`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub/models--org--tiny/refs").mkdir(parents=True)
    for revision, commit, family in (("main", "a" * 40, "llama"), ("old", "b" * 40, "gpt2")):
        shutil.copytree(tiny.causal(family), repository.parent / "snapshots" / commit)
        (repository / revision).write_text(commit)
    return repository


def test_a_revision_is_pinned_and_a_name_keeps_the_commit_that_it_was_opened_at(tiny, hub_cache, tmp_path):
    newest, pinned = (Source.open(name, "--pretrain") for name in ("org/tiny", "org/tiny@old"))
    (hub_cache / "main").write_text("b" * 40)
    assert_close(newest.load().state_dict(), plain_lm(tiny.causal("llama")).state_dict())
    assert Source.open("org/tiny", "--pretrain").fingerprint() == pinned.fingerprint() != newest.fingerprint()
    assert pinned.inputs() == []
    (hub_cache / "main").write_text("a" * 40)
    export(ActorNetwork(pinned, Tuning(2)), {}, tmp_path / "run")
    again = Source.open(tmp_path / "run/adapter", "--pretrain").load()
    assert_close(again.state_dict(), plain_lm(tiny.causal("gpt2")).state_dict())


def test_a_model_that_needs_a_missing_package_is_refused_with_that_cure(tiny, monkeypatch):
    def needy(*arguments, **options):
        raise ImportError("It requires the timm library.")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", needy)
    with pytest.raises(UserError, match=r"requires the timm library.*Install the package"):
        Source.of(tiny.causal("gpt2"), None, "model")


def test_a_gated_model_is_refused_with_the_advice_to_log_in(tmp_path, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            with pytest.raises(UserError, match=r"Ask for access.*hf auth login"):
                Source.open("org/gated", "--pretrain")
        finally:
            server.shutdown()
