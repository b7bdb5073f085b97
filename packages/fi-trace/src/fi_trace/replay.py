"""Runs a workload on the installed kernels against its definition's `run`, which is code from the dataset."""

import datetime
import functools
import platform
import sys
from collections.abc import Callable
from typing import Any

import torch

import fi_core
from fi_core.examples import rounding_baseline
from fi_core.testing import error_ratio, widened_copy
from fi_trace import timing
from fi_trace.binding import bind
from fi_trace.dataset import Dataset, Workload
from fi_trace.description import as_tuple, template_of
from fi_trace.files import append_line, write_json
from fi_trace.inputs import inputs_of
from fi_trace.schema import Json
from fi_trace.solution import installed_solution
from fi_trace.store import lock


@functools.cache
def load_run(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"__name__": "reference"}
    exec(compile(source, "<reference>", "exec"), namespace)
    run: Callable[..., Any] = namespace["run"]
    return run


def replay(dataset: Dataset, workload: Workload, device: torch.device) -> Json:
    """Evaluate the workload, add the Trace to the dataset, and return its evaluation."""
    try:
        with fi_core.unobserved():
            evaluation = _evaluate(dataset, workload, device)
    except fi_core.KernelUnavailableError as error:
        evaluation = {"status": "COMPILE_ERROR", "log": str(error)}
    except Exception as error:  # the reference is a stranger's code
        evaluation = {"status": "RUNTIME_ERROR", "log": f"{type(error).__name__}: {error}"}
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU {platform.machine()}"
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "fi_core")}
    evaluation["environment"] = {"hardware": hardware, "libs": libraries}
    evaluation["timestamp"] = datetime.datetime.now(datetime.UTC).isoformat()

    solution = installed_solution(workload.definition)
    author, op_type, name = solution["author"], workload.definition["op_type"], workload.definition["name"]
    trace = {"definition": name, "workload": workload.json, "solution": solution["name"], "evaluation": evaluation}
    with lock(dataset):
        write_json(dataset.file("solutions", author, op_type, name, f"{solution['name']}.json"), solution)
        append_line(dataset.file("traces", author, op_type, f"{name}.jsonl"), trace)
    return evaluation


def _evaluate(dataset: Dataset, workload: Workload, device: torch.device) -> Json:
    definition, inputs = workload.definition, inputs_of(dataset, workload, device)
    run, widened = load_run(definition["reference"]), [widened_copy(value, device) for value in inputs.values()]
    exact = dict(zip(definition["outputs"], as_tuple(run(*widened)), strict=True))
    call = bind(definition, inputs, workload.unused_outputs)
    call.run()
    fi_core.check_errors(wait=True)

    if wrong := [key for key, actual in call.outputs.items() if actual.shape != exact[key].shape]:
        return {"status": "INCORRECT_SHAPE", "log": f"the reference gives {wrong[0]} {tuple(exact[wrong[0]].shape)}"}
    arguments = call.operator.by_name(tuple(call.arguments))
    judges = template.judges if (template := template_of(fi_core.Call(call.operator, arguments))) else {}

    def judge(key: str, actual: torch.Tensor, exact: torch.Tensor) -> float:
        if key in judges:
            return judges[key](actual, exact, arguments)
        return error_ratio(actual, exact, rounding_baseline(exact, inputs))

    errors = [_errors(x, exact[key], functools.partial(judge, key)) for key, x in call.outputs.items()]
    ratio, absolute, relative = map(max, zip(*errors, strict=True))
    correctness = {"max_absolute_error": absolute, "max_relative_error": relative, "extra": {"error_ratio": ratio}}
    if not ratio <= 1:
        return {
            "status": "INCORRECT_NUMERICAL",
            "correctness": correctness,
            "log": f"{ratio:.3g} times the allowed error",
        }
    ours, theirs = timing.kernel_ms(call.run, device), timing.wall_ms(lambda: run(*inputs.values()), device)
    performance = {"latency_ms": ours, "reference_latency_ms": theirs, "speedup_factor": theirs / ours}
    return {"status": "PASSED", "correctness": correctness, "performance": performance}


def _errors(actual: torch.Tensor, exact: torch.Tensor, judge: Callable[..., float]) -> tuple[float, float, float]:
    """The error over what is allowed, the largest absolute error and the largest relative one, all finite for JSON."""
    if torch.equal(actual.to(exact.dtype), exact):  # spares a whole cache the arithmetic below
        return 0.0, 0.0, 0.0
    error = (actual.float() - exact.float()).abs().nan_to_num(0)
    relative = (error / exact.float().abs().clamp(min=1e-8)).nan_to_num(0)
    return min(judge(actual, exact), sys.float_info.max), float(error.max()), float(relative.max())
