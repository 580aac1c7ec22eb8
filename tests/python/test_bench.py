"""The benchmarks, on tiny shapes, and the pages that they fill. No time is held to a bar."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.measure import (
    compiling,
    contenders,
    eight_bit,
    eight_bit_errors,
    host_time,
    limits,
    max_logit,
    models,
    patterns,
    suite,
    workloads,
)
from bench.measure.process import in_new_process
from bench.measure.race import race
from bench.measure.ring import ring_blocks
from bench.measure.serving import Step, serve
from bench.records import RECORDED, STORED, Results
from bench.render import pages, plots, tables


def tiny(w):
    tokens = {"seq_q": min(w.seq_q, 96), "seq_kv": 96, "window": min(w.window, 20)}
    heads = {"heads": 2 * w.heads // w.kv_heads, "kv_heads": 2}
    return replace(w, batch=min(w.batch, 2), mean_document=min(w.mean_document, 30), **tokens, **heads)


def timed(phase, work, **seconds):
    return {"sizes": "1, 2, 3, 4", "passes": {phase: {"work": work, "seconds": seconds}}}


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_figures(page):
    assert pages.rewritten(page, STORED) == page.read_text(), "run `python -m bench render`"


def test_every_workload_is_checked_timed_and_drawn(tmp_path):
    chosen = [tiny(w) for w in (*workloads.GPU, *workloads.CPU) if not w.name.startswith("dense/")]
    cases = {w.name: partial(race, w, ["torch"], "cpu") for w in chosen}
    assert suite.run("cpu", cases, tmp_path) == 0

    results = Results.load(tmp_path / "cpu.json")
    assert list(results.cases) == list(cases)
    assert [r.work for r in results.races("float32/bert")] == [n * 2 * 64 * 96 * 96 * 2 * 2 for n in (2, 5)]
    assert "| bfloat16/whisper | 1, 96, 2, 64 |" in pages.rewritten(pages.PAGES[1], tmp_path)
    legend = plots.PLOTS["cpu"].draw(results).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["Regard", "PyTorch"]


def test_8_bit_products_and_patterns_are_checked_timed_and_drawn(tmp_path):
    small = [replace(p, batch=1, tokens=256, heads=2, dim=16, recorded=True) for p in patterns.PATTERNS]
    cases = {p.name: partial(patterns.time_pattern, p, "cpu") for p in small}
    cases |= {w.name: partial(eight_bit.time_in_8_bits, tiny(w), "cpu") for w in eight_bit.WORKLOADS[-4:]}
    assert suite.run("cpu", cases, tmp_path) == 0

    results = replace(Results.load(tmp_path / "cpu.json"), hardware=RECORDED.hardware)
    assert [race.work for race in results.races("score/alibi")] == [
        n * 2 * 16 * 128 * 257 * 2 for n in (2, 5)
    ]
    labels = plots.PLOTS["gpu-summary"].draw(results).axes[0].get_yticklabels()
    assert len(labels) == len({name.split("/")[0] for name in cases})


def test_a_wrong_result_gets_no_time_and_shows_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "attention", partial(contenders.attention, scale=0.2))
    w = tiny(workloads.CPU[0])
    assert suite.run("cpu", {w.name: partial(race, w, ["torch"], "cpu")}, tmp_path) == 1
    assert f"`{w.name}` failed: ValueError: wrong result" in pages.rewritten(pages.PAGES[1], tmp_path)


def test_a_partial_run_keeps_only_the_figures_of_this_machine(tmp_path):
    for machine, kept in ((suite.describe_machine("cpu"), ["old/case"]), (("another", "machine"), [])):
        Results(*machine, {"old/case": {}}).save(tmp_path / "cpu.json")
        suite.run("cpu", {"new/case": dict}, tmp_path)
        assert list(Results.load(tmp_path / "cpu.json").cases) == [*kept, "new/case"]


def test_recorded_peers_are_marked_and_count_only_on_a_gpu_like_their_own():
    recorded = [pattern for pattern in patterns.PATTERNS if pattern.recorded]
    assert set(RECORDED.cases) == {w.name for w in (*workloads.GPU, *eight_bit.WORKLOADS, *recorded)}
    seconds = RECORDED.cases["dense/d128-s16k"]["forward"]["flash3"]
    cases = {"dense/d128-s16k": timed("forward", 1e12, regard=2 * seconds, cudnn=3 * seconds)}
    same, other = (
        tables.races(Results(hardware, "", cases), ["dense"], 1e12, ["forward"])
        for hardware in (RECORDED.hardware, "another GPU")
    )
    assert same.endswith("FlashAttention-3 (recorded) | 0.50 |")
    assert other.endswith("cuDNN | 1.50 |")
    assert Results("NVIDIA H200").compares_with_record()


def test_a_summary_is_the_geometric_mean_and_the_range():
    cases = {f"decode/{n}": timed("forward", 1, regard=1, torch=n) for n in (0.5, 8)}
    assert "| 2 | **2.00** (0.50 to 8.00) |" in tables.summary(Results(cases=cases), ["decode"])


def test_the_other_measurements_run():
    case = serve(Step("", "", [(1, 5), (1, 40), (3, 20)], 4, 2, 16, window=8), "cpu")
    assert (case["bytes"], case["flops"]) == ((23 * 2 + 5 * 4) * 16 * 4, 37 * 4 * 16 * 4)
    assert "step/case" in tables.serving(
        Results(cases={"limit/copy": {"work": 1, "seconds": 1}, "step/case": case})
    )
    assert "The busiest of 2 ranks" in tables.ring(Results(cases={"ring/tiny": ring_blocks(64, 2, "cpu")}))
    isa = limits.instruction_set(torch.float32)
    operations = {"baseline": 96, "neon": 192, "avx2": 192, "avx512": 768}[isa]
    assert limits.loops_for(isa).multiply_in_registers(2, 10, 0) == 20 * operations


@pytest.mark.parametrize("case", [host_time.inference, host_time.training, host_time.new_shape])
def test_host_time_has_every_contender(monkeypatch, case):
    monkeypatch.setattr(host_time, "BURST", 2)
    monkeypatch.setattr(host_time, "ROUNDS", 1)
    table = tables.host_time(Results(cases={"host/case": host_time.host_time(case, "cpu")}))
    assert re.findall(r"`(\w+)`", table) == ["attention", "scaled_dot_product_attention", "flash_attn_func"]


@pytest.mark.parametrize("plot", plots.PLOTS.values(), ids=plots.PLOTS)
def test_each_plot_has_a_row_for_each_stored_case(plot):
    results = Results.load(STORED / f"{plot.device}.json")
    labels = [label.get_text() for label in plot.draw(results).axes[0].get_yticklabels()]
    if plot.drawer is plots.draw_groups:
        assert len(labels) == len(plot.groups)
    else:
        assert {label.split(",")[0] for label in labels} == {n for g in plot.groups for n in results.group(g)}


def test_whole_models_run_on_both_implementations():
    sizes = models.SMALL | {
        "hidden_size": 128,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 50,
    }
    assert list(models.train(sizes, "cpu", tokens=8)["seconds"]) == ["regard", "sdpa"]
    assert models.generate(sizes, "cpu", prompt=5, new=2)["tokens"] == 2
    batched = models.generate_batch(sizes, "cpu", prompts=3, longest=20, new=2)
    assert (batched["tokens"], len(batched["seconds"])) == (6, 3)


def test_the_costs_of_max_logit_and_of_compiling_are_measured():
    assert list(max_logit.with_and_without(16, 128, "cpu")) == ["without", "with"]
    assert [list(times) for times in compiling.first_calls("cpu").values()] == [["forward", "backward"]] * 2


def test_rounding_to_e4m3_is_the_only_large_error_on_the_cpu():
    errors = eight_bit_errors.of_random_inputs(1024, "cpu")["as drawn"]
    assert errors["8bit"] < 0.4
    assert errors["e4m3, less the inputs' rounding"] < 0.4
    assert 3 < errors["e4m3"] < 7


def test_a_new_process_gets_its_environment():
    case = in_new_process(partial(limits.cpu_peak, torch.float32), REGARD_CPU_ISA="baseline")
    assert case["isa"] == "baseline"


def test_only_selects_by_name():
    assert list(suite.select("gpu", re.compile("^ring|triangle"), [])) == [
        "memory/triangle",
        "ring/causal-256k",
    ]
