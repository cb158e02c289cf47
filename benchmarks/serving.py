"""Compare streaming over HTTP with `generate`, in new tokens a second, for 1 and 64 clients.

python benchmarks/serving.py [MODEL [KEY=VALUE ...]]

MODEL, llama-1b unless given, gets random weights and a byte-level tokenizer of made-up words, so
that both sides turn every token into text. The clients run in another process.
"""

import asyncio
import itertools
import json
import multiprocessing
import random
import statistics
import string
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import autodeploy
from autodeploy.config import parse_assignment

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 100, 200, 5
CLIENTS = 1, 64
SAMPLING = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
SETTINGS = {"skip_loading_weights": True, "max_seq_len": 512, "max_batch_size": max(CLIENTS)}


def made_up_tokenizer(size: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = dict(zip(words, range(size), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


async def stream(port: int, prompt: list[int]) -> int:
    """Connect, parse every chunk, and return how many there were."""
    body = json.dumps({"prompt": prompt, "stream": True} | SAMPLING)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    texts = []
    async for line in reader:
        if line.startswith(b"data: {"):
            texts.append(json.loads(line[6:])["choices"][0]["text"])
    writer.close()
    assert len("".join(texts).split()) == NEW_TOKENS
    return len(texts)


def over_http(port: int, prompts: list[list[int]]) -> tuple[float, int]:
    async def together() -> tuple[float, int]:
        start = time.perf_counter()
        chunks = await asyncio.gather(*(stream(port, prompt) for prompt in prompts))
        return time.perf_counter() - start, sum(chunks)

    return asyncio.run(together())


def compare(llm: "autodeploy.LLM") -> None:
    from autodeploy.server.run import Server, bind
    from autodeploy.server.settings import Settings

    def prompts(count: int) -> list[list[int]]:
        return [random.choices(range(llm.vocab_size), k=PROMPT_TOKENS) for _ in range(count)]

    server, listener = Server(llm, Settings("model")), bind("127.0.0.1", 0)
    listener.listen()
    port, params = listener.getsockname()[1], autodeploy.SamplingParams(**SAMPLING)
    serving = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    serving.start()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for count in CLIENTS:
            rounds = []
            for _ in range(1 + ROUNDS):  # the first warms up
                batch, start = prompts(count), time.perf_counter()
                llm.generate(batch, params)
                seconds = time.perf_counter() - start
                rounds.append((seconds, *clients.submit(over_http, port, prompts(count)).result()))
            python, http, chunks = map(statistics.median, zip(*rounds[1:], strict=True))
            tokens = count * NEW_TOKENS
            print(
                f"{count} clients: generate {tokens / python:,.0f} tokens/s, "
                f"HTTP {tokens / http:,.0f} tokens/s, ratio {python / http:.1%}, "
                f"{tokens / chunks:.1f} tokens a chunk"
            )
    server.should_exit = True
    serving.join()


def main(model: str = str(Path(__file__).parent / "models/llama-1b"), *assignments: str) -> None:
    from transformers import AutoConfig

    random.seed(0)
    tokenizer = made_up_tokenizer(AutoConfig.from_pretrained(model).vocab_size)
    layers = [SETTINGS, *map(parse_assignment, assignments)]
    with autodeploy.auto_deploy(model, layers, tokenizer=tokenizer) as llm:
        compare(llm)


if __name__ == "__main__":
    main(*sys.argv[1:])
