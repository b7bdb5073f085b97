"""The CPU time of one eager call."""

import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import fi_trace
from fi_bench.attention import Attention
from fi_bench.attention_calls import decode_wrapper, unplanned_decode
from fi_bench.groups.decode import one_query_each
from fi_bench.groups.norm import matches, rms_norm
from fi_bench.row import Call, Check, Row, ours_and_flashinfer, random_inputs, using
from fi_core import flashinfer_api, observers


def rmsnorm(hidden: int) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        function = library.rmsnorm
        return lambda x, weight, out: function(x, weight, out=out)

    return Row(
        group="host",
        name="rmsnorm(out=)",
        make_inputs=random_inputs(torch.bfloat16, (1, hidden), (hidden,), (1, hidden)),
        expect=lambda x, weight, out: matches(rms_norm, x, weight),
        **ours_and_flashinfer("fi_core.ops", setup),
        host_time=True,
    )


def decode_run(problem: Attention) -> Row:
    return Row(
        group="host",
        name="decode run",
        make_inputs=problem.make_inputs,
        expect=problem.expect,
        **ours_and_flashinfer("fi_attention", partial(decode_wrapper, problem=problem)),
        host_time=True,
    )


def decode_by_attention(problem: Attention) -> Row:
    """Our own API, beside FlashInfer's `run`."""

    def setup(library: Any, device: torch.device) -> Call:
        attention, batch = library.attention, library.Batch.paged(*problem.page_tables(device))
        return lambda q, k, v: attention(q, k, v, batch)

    return replace(decode_run(problem), name="decode attention()", ours=using("fi_attention", setup))


def decode_plan(problem: Attention, *, tables_on_host: bool) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        tables = problem.page_tables(device)
        if tables_on_host:  # as vLLM passes them: only the page ids are on the GPU
            tables = problem.page_tables(torch.device("cpu"))._replace(page_ids=tables.page_ids)
        wrapper, plan = unplanned_decode(library, device, problem, tables)

        def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
            plan()
            return wrapper

        return call

    def expect(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Check:
        check = problem.expect(q, k, v)
        return lambda wrapper: check(wrapper.run(q, (k, v)))

    return Row(
        group="host",
        name=f"decode plan b{len(problem.kv_lens)} {'host' if tables_on_host else 'GPU'} tables",
        make_inputs=problem.make_inputs,
        expect=expect,
        **ours_and_flashinfer("fi_attention", setup),
        host_time=True,
    )


def with_definitions_on(row: Row) -> Row:
    """The same call, already seen by a dump. Its cost is the difference between the two rows."""

    def setup(device: torch.device) -> Call:
        plain, folder = row.ours(device), tempfile.TemporaryDirectory()
        with fi_trace.dump(folder.name):
            dump = observers.active[-1]

        def call(*inputs: torch.Tensor, _kept_alive: object = folder) -> Any:
            observers.active.append(dump)  # for this call only, since other rows share the process
            try:
                return plain(*inputs)
            finally:
                observers.active.pop()

        return call

    return replace(row, name=f"{row.name} with definitions on", ours=setup, peers={})


def with_tracing_off(row: Row) -> Row:
    """The same call from a user's function that has a template. The library's own functions have no wrapper."""

    def setup(device: torch.device) -> Call:
        return flashinfer_api(row.ours(device), trace=lambda **_: None)

    return replace(row, name=f"{row.name} under a template with tracing off", ours=setup, peers={})


def rows() -> list[Row]:
    problem = one_query_each([256] * 64)
    return [
        rmsnorm(4096),
        decode_run(problem),
        decode_plan(problem, tables_on_host=True),
        decode_plan(problem, tables_on_host=False),
        decode_by_attention(problem),
        with_definitions_on(rmsnorm(4096)),
        with_definitions_on(decode_run(problem)),
        with_tracing_off(rmsnorm(4096)),
    ]
