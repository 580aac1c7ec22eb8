"""Takes a measurement where nothing that ran before can affect it."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from bench.records import Record


def in_new_process(measure: Callable[[], Record], **environment: str) -> Record:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(measure).result()
