import json
import shutil
import threading
from base64 import b64decode
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoTokenizer

import coati
from coati.cli import main
from tests.support.models import plain_classifier, plain_lm
from tests.support.runs import ANSWERS, PAIRS, PROMPTS, ROOT, count_vowels


@pytest.fixture(scope="module")
def sft(tiny, tmp_path_factory):
    """Its rows give the model a template, and are passed from Python, so that they cannot be read again."""
    settings = {"lora_rank": 2, "max_steps": 2, "save_every": 1, "lr_scheduler": "constant", "precision": "fp32"}
    path = tmp_path_factory.mktemp("secret-folder") / "sft"
    data = {"dataset": ANSWERS, "eval_dataset": ANSWERS[:2]}
    config = coati.SFTConfig(pretrain=tiny.causal("llama"), save_path=path, **data, **settings)
    return config, coati.train_sft(config)


def exported(source, output, **settings):
    return coati.export(coati.ExportConfig(source=source, output=output, **settings))


def assert_rounded(folder, source, dtype):
    got, wanted = (load_file(each / "model.safetensors") for each in (folder, source))
    assert got.keys() == wanted.keys()
    assert all(got[name].dtype == dtype and torch.equal(got[name], wanted[name].to(dtype)) for name in wanted)
    configs = [each / "generation_config.json" for each in (folder, source)]
    assert len({file.exists() and str(json.loads(file.read_text())["eos_token_id"]) for file in configs}) == 1
    assert len({AutoTokenizer.from_pretrained(each).chat_template for each in (folder, source)}) == 1


def test_a_run_is_rounded_once_and_gets_a_card_without_paths(sft, tmp_path):
    config, result = sft
    main(["export", str(result.path), "--output", str(tmp_path / "model-v1.5")])
    assert_rounded(tmp_path / "model-v1.5", result.path, torch.bfloat16)
    assert plain_lm(tmp_path / "model-v1.5").dtype == torch.bfloat16
    assert [entry.name for entry in tmp_path.iterdir()] == ["model-v1.5"]
    _, header, text = (tmp_path / "model-v1.5/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["pipeline_tag"] == "text-generation" and "base_model" not in header
    assert f"| loss | {result.start['eval/loss']:.3g} | {result.metrics[-1]['eval/loss']:.3g} |" in text
    assert "| lora_rank | `2` |" in text
    root = str(config.pretrain).rpartition("/")[0].encode()
    assert not any(root in file.read_bytes() for file in (tmp_path / "model-v1.5").iterdir())


def test_a_checkpoint_gives_the_model_of_a_run_that_ended_there(sft, tmp_path):
    config, result = sft
    shorter = coati.train_sft(replace(config, max_steps=1, save_path=tmp_path / "shorter", export_dtype="fp16"))
    checkpoint = shutil.copytree(result.path / "checkpoints/step-000001", tmp_path / "alone")
    assert_rounded(exported(checkpoint, tmp_path / "out", dtype="fp16"), shorter.path, torch.float16)
    assert plain_lm(shorter.path).dtype == torch.float16 and "| steps | 1 |" in (tmp_path / "out/README.md").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_a_policy_its_best_and_a_reward_model_are_exported(tiny, tmp_path):
    """The real GPT-2's config has one label, as a reward model's has."""
    shared = {"pretrain": tiny.causal("gpt2", num_labels=1), "need_optim_ckpt": True, "precision": "fp32"}
    reward = coati.train_reward_model(coati.RewardConfig(dataset=PAIRS, save_path=tmp_path / "rm", **shared)).path
    settings = {"prompt_dataset": PROMPTS, "eval_dataset": PROMPTS, "eval_every": 1, "reward_fn": count_vowels}
    settings |= {"num_episodes": 1, "experience_batch_size": 2, "max_new_tokens": 3}
    ppo = coati.train_ppo(coati.PPOConfig(save_path=tmp_path / "ppo", **settings, **shared)).path
    for number, (run, part) in enumerate([(reward, "."), (ppo, "best")]):
        for source in (part, "checkpoints/step-000001"):
            assert_rounded(exported(run / source, tmp_path / f"{number}-{len(source)}"), run, torch.bfloat16)
    assert plain_classifier(tmp_path / "0-1") and "| reward |" in (tmp_path / "1-4/README.md").read_text()


def test_a_checkpoint_of_the_first_release_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    saved = load_file("interrupted/checkpoints/step-000002/tensors-000.safetensors")
    model = plain_lm(exported("interrupted/checkpoints/step-000002", "out", dtype="fp32"))
    assert all(torch.equal(weight, saved[f"actor/model.{name}/weight"]) for name, weight in model.named_parameters())
    with pytest.raises(coati.UserError, match=r"Give a checkpoint, such as .*step-000002"):
        exported("interrupted", "other")


def test_mistakes_are_named_and_nothing_is_written(sft, tiny, tmp_path):
    run, out = sft[1].path, tmp_path / "out"
    damaged = shutil.copytree(run / "checkpoints/step-000002", tmp_path / "damaged")
    (damaged / "state.json").write_text("{}")
    for source, output, settings, message in (
        (run, run, {}, "no empty folder"),
        (tmp_path / "nothing", out, {}, "is not a folder"),
        (damaged, out, {}, "is damaged"),
        (run, out, {"pretrain": run}, "is for a checkpoint"),
        (run / "checkpoints/step-000002", out, {"pretrain": tiny.causal("gpt2")}, "is not the model that"),
        (run, out, {"public": True}, "is for push_to_hub"),
        (run, out, {"push_to_hub": "nobody"}, "OWNER/NAME"),
    ):
        with pytest.raises(coati.UserError, match=message):
            exported(source, output, **settings)
    assert not out.exists()


@pytest.fixture
def hub(monkeypatch):
    """A stand-in on loopback, with a public repository `me/open`. It gives its repositories, and their files."""
    repositories = {"me/open": {"private": False}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/api/models/").partition("?")[0]
            if "/tree/" in name:
                files = repositories[name.partition("/tree/")[0]].get("files", {})
                return self.answer([{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files])
            self.answer({"id": name, **repositories.get(name, {}), "files": None}, 200 if name in repositories else 404)

        def do_POST(self):
            body, name = self.rfile.read(int(self.headers["Content-Length"])), "/".join(self.path.split("/")[3:5])
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                is_private = asked.get("private", asked.get("visibility") == "private")
                if is_allowed := asked["organization"] == "me":
                    repositories.setdefault(name, {"private": is_private})
                self.answer({"url": f"{address}/{name}"}, 200 if is_allowed else 403)
            elif "/preupload/" in self.path:
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                self.answer({"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]})
            elif "/commit/" in self.path:
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                repositories[name].setdefault("files", {}).update({f["path"]: b64decode(f["content"]) for f in files})
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "deletedFile":
                        del repositories[name]["files"][line["value"]["path"]]
                self.answer({"commitUrl": f"{address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
            else:  # the card's header is validated
                self.answer({})

        def answer(self, value, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", address := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield repositories
        server.shutdown()


def test_an_upload_is_made_only_when_asked_for_and_is_private_unless_that_is(sft, hub, tmp_path):
    run = sft[1].path
    exported(run, tmp_path / "kept")
    with pytest.raises(coati.UserError, match="anyone can read it"):
        exported(run, tmp_path / "a", push_to_hub="me/open")
    assert hub == {"me/open": {"private": False}}
    with pytest.raises(coati.UserError, match="cannot be opened"):
        exported(run, tmp_path / "a", push_to_hub="you/model")
    files = exported(run, tmp_path / "a", push_to_hub="me/model").iterdir()
    assert hub["me/model"] == {"private": True, "files": {file.name: file.read_bytes() for file in files}}
    exported(run, tmp_path / "b", push_to_hub="me/shared", public=True)
    assert not hub["me/shared"]["private"] and b"me/shared" in hub["me/shared"]["files"]["README.md"]


def test_an_upload_takes_the_place_of_the_earlier_model_and_of_nothing_else(sft, hub, tmp_path):
    earlier = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "pytorch_model.bin", "config.json"]
    earlier += ["adapter_config.json", "tokenizer.model", "added_tokens.json", "additional_chat_templates/a[1].jinja"]
    others = dict.fromkeys(["LICENSE", ".gitattributes", "results.json", "v1/model.safetensors"], b"mine")
    hub["me/model"] = {"private": True, "files": dict.fromkeys(earlier, b"old") | others}
    files = exported(sft[1].path, tmp_path / "out", push_to_hub="me/model").iterdir()
    assert hub["me/model"]["files"] == {file.name: file.read_bytes() for file in files} | others
