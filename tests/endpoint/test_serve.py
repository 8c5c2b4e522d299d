"""`coati serve --pretrain`, against plain transformers. Every server here listens on 127.0.0.1."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from coati.config.inference import ServeConfig
from coati.errors import UserError
from coati.images import Image
from coati.rewards.waiting import in_thread
from coati.rollout.base import Decoder
from coati.tools.serve import open_server
from coati.tools.serve.model import ModelServer
from tests.endpoint.test_training import played
from tests.support import vision
from tests.support.agents import ROWS
from tests.support.models import plain_lm
from tests.support.outside_agents import TOOLS, post


@pytest.fixture
def served():
    with ExitStack() as stack:

        def start(folder, key="any", **flags):
            server = stack.enter_context(open_server(ServeConfig(pretrain=folder, port=0, precision="fp32", **flags)))
            in_thread(server.run)
            return stack.enter_context(openai.OpenAI(base_url=server.url, api_key=key, max_retries=0))

        yield start


def greedy(model, tokenizer, inputs, count=6):
    [tokens] = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def plain_reply(model, folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return greedy(model, tokenizer, inputs)


def reply(client, messages, **request):
    request = {"model": "any", "messages": messages, "max_tokens": 6, "temperature": 0} | request
    return client.chat.completions.create(**request).choices[0].message.content.strip()


def test_many_clients_share_a_batch_and_get_the_replies_of_transformers(served, seeing, monkeypatch):
    folder, sizes, step = seeing("llava"), [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self: sizes.append(self.batch_size) or step(self))
    url, asked = served(folder).base_url, [[{"role": "user", "content": f"Task {n}."}] for n in range(16)]

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=url, api_key="any") as client:
            request = {"model": "any", "max_tokens": 6, "temperature": 0}
            return await asyncio.gather(*(client.chat.completions.create(messages=one, **request) for one in asked))

    model, got = (
        vision.plain_model(folder),
        [each.choices[0].message.content.strip() for each in asyncio.run(ask_all())],
    )
    assert got == [plain_reply(model, folder, messages) for messages in asked] and max(sizes) > 1


def test_a_seed_repeats_a_reply(served, callers):
    client = served(callers["qwen2_5"])
    seeded = [reply(client, ROWS[0]["prompt"], temperature=5, seed=seed) for seed in (1, 2, 1)]
    assert seeded[0] == seeded[2] != seeded[1]
    assert len({reply(client, ROWS[0]["prompt"], temperature=5) for _ in range(3)}) == 3


def test_an_adapter_behind_a_key(served, callers, tmp_path, monkeypatch):
    folder, messages = callers["qwen2_5"], ROWS[0]["prompt"]
    torch.manual_seed(0)
    model = get_peft_model(
        plain_lm(folder), LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    )
    model.save_pretrained(tmp_path)
    monkeypatch.setenv("MY_KEY", "hunter2")
    client = served(tmp_path, "hunter2", api_key="env:MY_KEY")
    assert (
        reply(client, messages)
        == plain_reply(model, folder, messages)
        != plain_reply(plain_lm(folder), folder, messages)
    )
    with pytest.raises(openai.AuthenticationError):
        reply(client.with_options(api_key="hunter3"), messages)


def test_without_a_key_only_this_hosts_programs_are_served(served, callers):
    client = served(callers["qwen2_5"])
    for header in ({"Origin": "https://page.invalid"}, {"Host": "page.invalid"}):
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers=header)
    everywhere = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))
    with pytest.raises(UserError, match="needs a key"):
        ModelServer(ServeConfig(pretrain=callers["qwen2_5"], host="0.0.0.0"), everywhere)


def test_the_command_prints_its_url_and_ends_on_a_signal(callers):
    command = [sys.executable, "-m", "coati", "serve", "--pretrain", callers["qwen2_5"], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:") and url.endswith("/v1")
            assert post(url, "any", messages=ROWS[0]["prompt"], tools=TOOLS, temperature=0)["tool_calls"]
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()


def with_image(picture):
    image = {"type": "image_url", "image_url": {"url": Image.of(picture).data_url()}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_images_get_the_replies_of_transformers(served, seeing, name):
    client, model, processor = (
        served(seeing(name)),
        vision.plain_model(seeing(name)),
        vision.plain_processor(seeing(name)),
    )
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    text = processor.tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    for picture in map(vision.picture, range(3)):
        wanted = greedy(model, processor.tokenizer, vision.plain_inputs(processor, text, [picture]))
        assert reply(client, with_image(picture)) == wanted


@pytest.mark.parametrize("overlap", [False, True])
def test_an_agent_is_trained_on_the_images_that_it_sends(seeing, tmp_path, overlap):
    def solve(base_url, api_key, prompt, seed):
        prompt += [post(base_url, api_key, messages=prompt), *with_image(vision.picture(seed % 1000))]
        return len(post(base_url, api_key, messages=prompt)["content"])

    rows = [{"prompt": [{"role": "user", "content": "Look."}], "image": vision.picture(seed)} for seed in (1, 2)]
    settings = {"max_new_tokens": 4, "num_episodes": 2, "overlap": overlap, "save_every": 1, "resume": True}
    samples = played(seeing("qwen2_5_vl"), solve, rows, save_path=tmp_path, **settings)
    assert len(samples) == 16 and not any(sample.fault for sample in samples)
    for sample in samples:
        assert len({token.image for token in sample.rows[-1].tokens if hasattr(token, "image")}) == 2
    assert all(sample.sampler_gaps.abs().max() < 1e-4 for sample in samples[:8])
