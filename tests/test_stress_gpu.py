"""Every example on a GPU that is busy, shared by threads and graphs, or out of memory.

Calls that run at once get different inputs, since equal ones would hide any memory that they share.
"""

import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fi_core
from fi_core.examples import specs_of
from runtime_support import EXAMPLES, run_in_fresh_process
from stress_support import SeededInputs, Trial, bits_in, no_gpu_memory_left

each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
HOLD_CYCLES = 20_000_000  # about 10 ms, in which the host queues what is to run at once


@pytest.fixture(scope="module")
def streams():
    return torch.cuda.Stream(), torch.cuda.Stream()


def calls_of(example, count):
    calls = [example(SeededInputs("cuda", seed)) for seed in range(count)]
    torch.cuda.synchronize()  # other streams will use them
    return calls


def trials_of(example, count):
    trials = [Trial(call) for call in calls_of(example, count)]
    torch.cuda.synchronize()
    return trials


def assert_no_differences(*trials):
    torch.cuda.synchronize()
    assert [trial.differences.item() for trial in trials] == [0] * len(trials)


def hold_back(streams):
    torch.cuda._sleep(HOLD_CYCLES)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


def in_threads(streams, jobs):
    """Start the jobs together, each with a thread and a stream of its own."""
    start = threading.Barrier(len(jobs))

    def work(stream, job):
        start.wait()
        with torch.cuda.stream(stream):
            return job()

    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(work, streams, jobs))


def test_a_trial_counts_each_element_that_differs():
    steps = iter([(1, 7), (1, 7), (2, 7), (1, 8), (1, 7)])

    def flaky(state):
        step, result = next(steps)
        state.add_(step)
        return torch.full((10,), result)

    trial = Trial(functools.partial(flaky, torch.zeros(3)))
    trial.repeat(4)
    assert trial.differences == 3 + 10


@pytest.mark.gpu
@each_example
def test_a_thousand_repeats_on_a_busy_gpu_give_the_same_bits(example, streams):
    square = torch.ones(3072, 3072, dtype=torch.bfloat16, device="cuda")
    product, large = torch.empty_like(square), torch.zeros(2**25, device="cuda")
    # One takes the SMs, and the other the memory and L2, each for about as long as the host needs for a repeat.
    loads = itertools.cycle([functools.partial(torch.mm, square, square, out=product), large.neg_])
    [trial] = trials_of(example, 1)
    for load in itertools.islice(loads, 1000):
        with torch.cuda.stream(streams[0]):
            load()
        trial.repeat()
    assert_no_differences(trial)


@pytest.mark.gpu
@each_example
def test_two_threads_on_two_streams(example, streams):
    trials = trials_of(example, 2)
    hold_back(streams)
    in_threads(streams, [functools.partial(trial.repeat, 30) for trial in trials])
    assert_no_differences(*trials)


@pytest.mark.gpu
@each_example
def test_two_graphs_replay_at_once(example, streams):
    trials, graphs = trials_of(example, 2), [torch.cuda.CUDAGraph() for _ in streams]
    for trial, graph, stream in zip(trials, graphs, streams, strict=True):
        with torch.cuda.graph(graph, stream=stream):  # torch gives cuBLAS a workspace for each stream
            trial.repeat(5)
    hold_back(streams)
    for graph, stream in [*zip(graphs, streams, strict=True)] * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    assert_no_differences(*trials)


@pytest.mark.gpu
@each_example
def test_a_call_works_after_running_out_of_memory(example):
    [trial] = trials_of(example, 1)
    spare = [torch.empty(2**power, dtype=torch.uint8, device="cuda") for power in (20, 20, 18, 16, 14, 12, 9)]
    outcome, failures = None, 0
    with no_gpu_memory_left():
        while outcome is None and spare:
            try:
                outcome = trial.run()
            except torch.OutOfMemoryError:
                failures += 1
                spare.pop()  # the next try gets further, and may fail between two launches
    assert failures or not trial.new_results
    if outcome is not None:
        trial.count(outcome)
    trial.repeat()
    assert_no_differences(trial)


@pytest.mark.gpu
@each_example
def test_a_call_is_a_new_threads_first_use_of_cuda(example):
    [trial] = trials_of(example, 1)
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(trial.run).result()
    trial.count(outcome)
    assert_no_differences(trial)


def outcome_of(call):
    return bits_in(call(), call.args, call.keywords)


def _captured(calls):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcomes = [outcome_of(call) for call in calls]
    graph.replay()
    return outcomes


def _raced(calls):
    return in_threads([torch.cuda.Stream() for _ in calls], [functools.partial(outcome_of, call) for call in calls])


FIRST_CALLS = {"captured": _captured, "raced": _raced}


def _check_first_calls(way):
    for name, example in EXAMPLES.items():
        print(name, flush=True)  # the last one is the one that failed
        outcomes = FIRST_CALLS[way](calls_of(example, 2))
        torch.cuda.synchronize()
        fi_core.check_errors()
        torch.testing.assert_close(outcomes, [outcome_of(call) for call in calls_of(example, 2)], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("way", FIRST_CALLS)
def test_the_first_calls_of_a_process(way):
    """Each kernel is loaded during a graph's capture, or by two threads at once."""
    card = fi_core.card_of("cuda")
    with contextlib.suppress(fi_core.KernelUnavailableError):  # the process will say which
        fi_core.build(spec for example in EXAMPLES.values() for spec in specs_of(example, card))
    run_in_fresh_process(_check_first_calls, way)
