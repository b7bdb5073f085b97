"""Generates with an unmodified mini-sglang from a seeded small Qwen3, and compares its logits with transformers'.

It decodes greedily and then samples in each of mini-sglang's ways. It needs a GPU, nvcc for mini-sglang's own kernels,
and `minisgl` on the path.
"""

import sys
import tempfile
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from fi_core.testing import error_ratio

VOCABULARY, PROMPT_LENGTHS, NEW_TOKENS = 512, (5, 70, 300), 8
# mini-sglang picks one sampling function for a whole batch, so each of these gets a batch of its own.
SETTINGS = (
    dict(temperature=0.0, top_k=1),
    dict(temperature=0.7),
    dict(temperature=0.7, top_k=20),
    dict(temperature=0.7, top_p=0.3),
    dict(temperature=0.7, top_k=20, top_p=0.5),
)


def save_model(folder):
    torch.manual_seed(0)
    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, head_dim=128)
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=2, max_position_embeddings=1024, **sizes)
    Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", chat_template="none").save_pretrained(folder)


def generate(llm, prompts, settings):
    """For each prompt, the logits and the token of each step."""
    from minisgl.core import SamplingParams

    sampler, steps, requests = llm.engine.sampler, [[] for _ in prompts], []
    forward_batch, sample = llm.engine.forward_batch, sampler.sample

    def note_requests(batch, arguments):
        requests[:] = [request.uid for request in batch.reqs]
        return forward_batch(batch, arguments)

    def note_logits(logits, arguments):
        tokens = sample(logits, arguments)
        # The graphs reuse one buffer. Reading it here would wait for the GPU, and so end the scheduler's overlap.
        for request, row, token in zip(requests, logits.clone(), tokens, strict=True):
            steps[request].append((row, token))
        return tokens

    with patch.object(llm.engine, "forward_batch", note_requests), patch.object(sampler, "sample", note_logits):
        llm.generate(prompts, SamplingParams(ignore_eos=True, max_tokens=NEW_TOKENS, **settings))
    torch.cuda.synchronize()
    return [[(row.cpu().bfloat16(), int(token)) for row, token in seen] for seen in steps]


@torch.no_grad()
def worst_error(references, prompts, steps):
    """Over what is allowed, which is about twice the error of transformers' own bf16 against its fp32."""
    ratios = []
    for prompt, seen in zip(prompts, steps, strict=True):
        logits, tokens = zip(*seen, strict=True)
        ids = torch.tensor([[*prompt, *tokens[:-1]]])
        expected = (model(ids).logits[0, -NEW_TOKENS:] for model in references)
        ratios.append(error_ratio(torch.stack(logits), *expected))
    return max(ratios)


def is_allowed(logits, token, temperature, top_k=VOCABULARY, top_p=1.0):
    """Whether top-k and then top-p keep the token. Tokens that tie with a kept one count as kept."""
    kept = logits >= logits.topk(top_k).values[-1]
    probs = (logits.double() / (temperature or 1)).masked_fill(~kept, -torch.inf).softmax(0)
    return bool(kept[token] and probs[logits > logits[token]].sum() < top_p)


def check(llm, references, prompts, settings):
    steps = generate(llm, prompts, settings)
    ratio, draws = worst_error(references, prompts, steps), [step for seen in steps for step in seen]
    allowed = sum(is_allowed(logits, token, **settings) for logits, token in draws)
    likeliest = sum(bool(logits[token] == logits.max()) for logits, token in draws)
    print(
        f"{settings}: the logits' error is {ratio:.2f} of what is allowed; "
        f"of {len(draws)} tokens, {allowed} pass the filters and {likeliest} are the likeliest"
    )
    is_greedy = settings["temperature"] == 0
    return ratio <= 1 and allowed == len(draws) and (likeliest == len(draws)) == is_greedy


def main():
    from minisgl.llm import LLM

    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        references = [Qwen3ForCausalLM.from_pretrained(folder, dtype=kind) for kind in (torch.float32, torch.bfloat16)]
        batches = [[torch.randint(2, VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS] for _ in SETTINGS]
        llm = LLM(folder, attention_backend="fi", cuda_graph_max_bs=4, num_page_override=4096)
        passed = [check(llm, references, *batch) for batch in zip(batches, SETTINGS, strict=True)]
        llm.shutdown()
    print(f"{sum(passed)} of {len(passed)} settings passed")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
