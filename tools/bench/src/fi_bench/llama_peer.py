"""fi_generate's runner as an engine on FlashInfer has it: one plan for each step, and graphs for decode."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_bench.attention import indptr, int32
from fi_bench.attention_calls import workspace
from fi_bench.llama_models import LibraryLlama
from fi_generate import Chunk, Limits, Llama, Output, Runner, Sampling, Step, capture

_HOST = torch.device("cpu")  # a plan that is given lengths on the GPU waits for them
_Run = Callable[..., object]  # (q, pages, out=)


class Routes(NamedTuple):
    prefill: str  # "fa2" or "fa3"
    decode: str  # "fa2" or "xqa"


class FlashInferRunner(Runner):
    """Every request must sample with the filters of `sampling`, and have at most `longest` tokens.

    In a mixed step the decodes and the prompts each go to their own kernel, since a prefill tile would be nearly empty.
    """

    def __init__(self, source: Llama, limits: Limits, routes: Routes, sampling: Sampling, longest: int) -> None:
        self._library, device = import_module("flashinfer"), source.device
        super().__init__(LibraryLlama(source, self._library), limits)
        for keys, values in self.cache:  # a kernel may multiply what lies past a request's end by 0
            keys.zero_()
            values.zero_()
        self._sampling = sampling
        self._uses_xqa = routes.decode == "xqa"
        self._prefill = self._library.BatchPrefillWithPagedKVCacheWrapper(workspace(device), backend=routes.prefill)
        self._decodes: dict[int | None, Any] = {}  # by the size of their graph
        self._page_table = torch.zeros(limits.max_batch, limits.pages_for(longest), dtype=torch.int32, device=device)
        self._columns = torch.arange(self._page_table.shape[1], device=device)
        self._lengths = torch.zeros(limits.max_batch, dtype=torch.int32, device=device)
        self._planned: list[tuple[slice, _Run]] = []

    def run(self, chunks: Sequence[Chunk]) -> Output:
        """Each size of decode gets a graph when first met: FlashInfer's cache write cannot skip a row of padding."""
        size = len(chunks)
        self.buffer.upload(chunks)
        step = self.buffer.view(sum(chunk.stop - chunk.start for chunk in chunks), size)
        self._plan(chunks, step)
        if not step.is_decode or self.model.device.type != "cuda":
            return self.forward(step)
        if size not in self.graphs:
            self.graphs |= capture(lambda _: self.forward(step), [size])
        graph, output = self.graphs[size]
        graph.replay()
        return output

    def forward(self, step: Step) -> Output:
        """`step` must have the lengths and pages of the last `run`."""
        library, model, head_size = self._library, self.model, self.model.config.head_size
        tables = step.page_ids, step.kv_indptr, step.last_page_len

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # Not in place, which moves as many bytes but leaves gaps between the queries, and XQA takes none.
            rotated = library.apply_rope_with_cos_sin_cache(
                step.positions, q.flatten(1), k.flatten(1), head_size, model.cos_sin
            )
            q, k, pages = rotated[0].view(q.shape), rotated[1].view(k.shape), self.cache[layer]
            library.append_paged_kv_cache(k, v, step.batch_indices, step.positions, pages, *tables)
            out = torch.empty_like(q)
            for rows, run in self._planned:
                run(q[rows], pages, out=out[rows])
            return out

        hidden = model.hidden_states(step.tokens, attend)
        logits = model.logits(hidden if step.is_decode else hidden.index_select(0, step.q_indptr[1:] - 1))
        tokens = library.top_k_top_p_sampling_from_logits(
            logits / step.temperature[:, None],
            self._sampling.top_k,  # as a number, which takes FlashInfer's fast path
            self._sampling.top_p,
            seed=step.seed[:1],
            offset=step.offset[:1],
        )
        return Output(logits, tokens)

    def _plan(self, chunks: Sequence[Chunk], step: Step) -> None:
        q_lens = [chunk.stop - chunk.start for chunk in chunks]
        decodes = next((index for index, length in enumerate(q_lens) if length > 1), len(chunks))
        pages = [self.limits.pages_for(chunk.stop) for chunk in chunks]
        last_page_len = int32([(chunk.stop - 1) % self.limits.page_size + 1 for chunk in chunks], _HOST)
        page_ids = step.page_ids[: sum(pages)].tensor_split([sum(pages[:decodes])])
        config, dtype = self.model.config, self.model.dtype
        sizes = config.q_heads, config.kv_heads, config.head_size, self.limits.page_size
        dtypes = {"q_data_type": dtype, "kv_data_type": dtype}

        self._planned = []
        if decodes and self._uses_xqa:
            self._planned.append((slice(decodes), self._plan_xqa(step, decodes)))
        elif decodes:
            wrapper = self._decode_wrapper(step)
            wrapper.plan(indptr(pages[:decodes], _HOST), page_ids[0], last_page_len[:decodes], *sizes, **dtypes)
            self._planned.append((slice(decodes), wrapper.run))
        if not step.is_decode:
            indptrs = indptr(q_lens[decodes:], _HOST), indptr(pages[decodes:], _HOST)
            self._prefill.plan(*indptrs, page_ids[1], last_page_len[decodes:], *sizes, causal=True, **dtypes)
            self._planned.append((slice(decodes, None), self._prefill.run))

    def _decode_wrapper(self, step: Step) -> Any:
        size = len(step.tokens) if step.is_decode else None
        if size not in self._decodes:
            for_graph = {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": step.kv_indptr.clone(),
                "paged_kv_indices_buffer": step.page_ids.clone(),
                "paged_kv_last_page_len_buffer": step.last_page_len.clone(),
            }
            self._decodes[size] = self._library.BatchDecodeWithPagedKVCacheWrapper(
                workspace(self.model.device), use_tensor_cores=True, backend="fa2", **(for_graph if size else {})
            )
        return self._decodes[size]

    def _plan_xqa(self, step: Step, decodes: int) -> _Run:
        table, lengths = self._page_table[:decodes], self._lengths[:decodes]
        entries = step.kv_indptr[:decodes, None] + self._columns  # those past a request's end go unused
        torch.take(step.page_ids, entries.clamp_(max=len(step.page_ids) - 1), out=table)
        torch.add(step.positions[:decodes], 1, out=lengths)
        return partial(
            import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache,
            workspace_buffer=workspace(self.model.device, owner="xqa"),
            block_tables=table,
            seq_lens=lengths,
            max_seq_len=table.shape[1] * self.limits.page_size,
            bmm1_scale=self.model.config.head_size**-0.5,
        )
