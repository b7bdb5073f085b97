"""Generates with an unmodified mini-sglang from a seeded small Qwen3, and compares its logits with transformers'.

It needs a GPU, nvcc for mini-sglang's own kernels, and `minisgl` on the path.
"""

import sys
import tempfile

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from fi_core.testing import error_ratio

VOCABULARY, PROMPT_LENGTHS, NEW_TOKENS = 512, (5, 70, 300), 8


def save_model(folder):
    torch.manual_seed(0)
    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, head_dim=128)
    config = Qwen3Config(vocab_size=VOCABULARY, num_hidden_layers=2, max_position_embeddings=1024, **sizes)
    Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", chat_template="none").save_pretrained(folder)


def generate(folder, prompts):
    """For each prompt, the logits and the token of each step."""
    from minisgl.core import SamplingParams
    from minisgl.llm import LLM

    llm = LLM(folder, attention_backend="fi", cuda_graph_max_bs=4, num_page_override=4096)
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

    llm.engine.forward_batch, sampler.sample = note_requests, note_logits
    llm.generate(prompts, SamplingParams(ignore_eos=True, max_tokens=NEW_TOKENS))
    llm.shutdown()
    return [[(row.cpu().bfloat16(), int(token)) for row, token in seen] for seen in steps]


@torch.no_grad()
def worst_error(folder, prompts, steps):
    """Over what is allowed, which is about twice the error of transformers' own bf16 against its fp32."""
    references = [Qwen3ForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    ratios = []
    for prompt, seen in zip(prompts, steps, strict=True):
        logits, tokens = zip(*seen, strict=True)
        ids = torch.tensor([[*prompt, *tokens[:-1]]])
        expected = (model(ids).logits[0, -NEW_TOKENS:] for model in references)
        ratios.append(error_ratio(torch.stack(logits), *expected))
    return max(ratios)


def main():
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        prompts = [torch.randint(2, VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS]
        ratio = worst_error(folder, prompts, generate(folder, prompts))
    print(f"The logits' error is {ratio:.2f} of what is allowed")
    return not ratio <= 1


if __name__ == "__main__":
    sys.exit(main())
