"""Processes that stay up for many tests, joined by gloo on the loopback interface."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

PROCESSES = 4
_PATIENCE = 300  # seconds, on a busy machine


class Ranks:
    """Smaller groups take the last processes, so that ranks in a group differ from global ones."""

    def __init__(self, folder):
        self._folder, self._pipes, self._processes = folder, [], []

    def run(self, count, function, *arguments, **keywords):
        """What `function(group, ...)` returns on each rank of a group of `count`."""
        if not self._processes:
            self._start()
        pipes, results = self._pipes[-count:], {}
        task = pickle.dumps((count, function, arguments, keywords))  # `send` would share the tensors' memory
        for pipe in pipes:
            pipe.send_bytes(task)
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, _PATIENCE)
            failure, result = ready[0].recv() if ready else ("a rank hangs", None)
            if failure:
                self.close()  # the others may be waiting for it
                raise AssertionError(failure)
            results[ready[0]] = result
        return tuple(results[pipe] for pipe in pipes)

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["regard.distributed"])  # PyTorch is slow to import
        store = f"{tempfile.mkdtemp(dir=self._folder)}/store"
        self._pipes, theirs = zip(*(context.Pipe() for _ in range(PROCESSES)), strict=True)
        for rank, pipe in enumerate(theirs):
            self._processes.append(context.Process(target=_serve, args=(rank, store, pipe), daemon=True))
            self._processes[-1].start()


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=PROCESSES, rank=rank)
    groups = {count: dist.new_group(range(PROCESSES - count, PROCESSES)) for count in range(1, PROCESSES)}
    while True:
        count, function, arguments, keywords = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(groups.get(count), *arguments, **keywords)))
        except Exception:  # noqa: BLE001
            pipe.send((f"process {rank}: {traceback.format_exc()}", None))
