"""Generate text with a GPT-2 model, keeping its key/value cache on the device.

    pip install "tokenizers>=1"
    python examples/generate.py model.onnx tokenizer.json "The lighthouse keeper"

The model takes input_ids, attention_mask, position_ids and past_key_values.*, and yields logits
and present.*, as Hugging Face's exports for text generation with a past do.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

import gpufsa


def generate(session: gpufsa.InferenceSession, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest next token, `count` times."""
    shapes = {given.name: given.shape for given in session.get_inputs()}
    past = [name for name in shapes if name.startswith("past_key_values")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    cache = [np.zeros((1, shapes[name][1], 0, shapes[name][3]), np.float32) for name in past]
    tokens, seen = prompt, 0
    for _ in range(count):
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": seen + np.arange(len(tokens))[None],
            **dict(zip(past, cache, strict=True)),
        }
        # The new cache stays on the device. Only the last position's logits come back.
        logits, *cache = session.run(wanted, feeds, on_device=True)
        seen, tokens = seen + len(tokens), [int(logits[0, -1].get().argmax())]
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or arguments.tokens < 1:
        parser.error("give a prompt, and ask for at least one token")
    session = gpufsa.InferenceSession(arguments.model, fallback=False)
    tokens, times = [], [time.perf_counter()]
    for token in generate(session, prompt, arguments.tokens):
        tokens.append(token)
        times.append(time.perf_counter())
    print(tokenizer.decode(prompt + tokens))
    print(f"Median time per token: {np.median(np.diff(times)) * 1000:.1f} ms", file=sys.stderr)


if __name__ == "__main__":
    main()
