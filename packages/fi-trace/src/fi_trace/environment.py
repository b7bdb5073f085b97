"""Starts the tracing that environment variables ask for. fi-core calls this when it is imported."""

import atexit
import contextlib

from fi_core import settings
from fi_trace.apply import enable_apply
from fi_trace.dumping import dump
from fi_trace.recording import record


def start() -> None:
    running = contextlib.ExitStack()
    atexit.register(running.close)
    if settings.dumps_definitions():
        running.enter_context(dump())
    for options in settings.recordings():
        running.enter_context(record(**options))
    if folder := settings.solutions_dataset():
        enable_apply(folder)
