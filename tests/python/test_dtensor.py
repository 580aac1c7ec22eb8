"""DTensors on 4 ranks. The ranks' side of each test is in dtensor_cases.py."""

import dtensor_cases as cases
import pytest
from ranks import Ranks

# The kind of call; the axis that each dimension of the mesh shards, in the inputs and in out; and keywords.
CASES = {
    "replicated": ("terms", [None], [None], {}),
    "by batch": ("terms", [0], [0], {}),
    "by head": ("terms", [2], [2], {}),
    "by batch and head": ("terms", [0, 2], [0, 2], {}),
    "by head twice": ("terms", [2, 2], [2, 2], {}),
    "by token": ("terms", [1, 2], [None, 2], {}),
    "one key-value head": ("bshd", [2], [2], {"kv_heads": 1}),
    "too few key-value heads": ("bshd", [2], [None], {"kv_heads": 2}),
    "patterns": ("patterns", [0, 2], [0, 2], {}),
    "bhsd": ("bhsd", [1, 0], [1, 0], {}),
    "sbhd": ("sbhd", [1, 2], [1, 2], {}),
    "thd": ("thd", [0, 1], [None, 1], {}),
    "compiled": ("terms", [0, 2], [0, 2], {"compiled": True}),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield lambda *arguments, **keywords: pool.run(4, *arguments, **keywords)
    pool.close()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_and_gradients_are_those_of_one_device(run, case):
    run(cases.equals_one_device, *case[:3], **case[3])


@pytest.mark.parametrize("axis", [0, 2])
def test_pages(run, axis):
    run(cases.reads_pages, axis)


def test_replicas_drop_the_same_elements_whatever_their_seeds(run):
    first, *others = run(cases.replicas_drop_the_same)
    assert others == [first] * 3


def test_patch_leaves_dtensors_to_pytorch(run):
    run(cases.patched_dtensors)


def test_patch_inside_context_parallel_sees_the_whole_sequence(run):
    run(cases.patched_context_parallel)
