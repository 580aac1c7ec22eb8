"""Markdown for each kind of measurement. Where there is none, a function gives the empty string."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from bench.records import Race, Record, Results

PHASES = ("forward", "backward")
LINKS = {"NVLink 4": 450e9, "400 Gb/s InfiniBand": 50e9}  # nominal bytes a second, one way
BEST_FLOPS = 750e12  # about the best of any attention kernel on Hopper, at head dim 128
LAUNCH_SECONDS = 3e-6
GPU_GROUPS = ("dense", "model", "repeatable", "option", "tiny", "decode", "fp8", "quantized", "mask", "score")
GROUPS = {
    "dense": "plain and causal",
    "model": "grouped heads, packing, windows, odd head dims",
    "repeatable": "deterministic backward",
    "option": "dropout, bias, masks and the like",
    "tiny": "very short sequences in large batches",
    "fp8": "e4m3 inputs, against cuDNN's",
    "quantized": '`precision="8bit"`, against cuDNN in bfloat16',
    "mask": "FlexAttention's masks",
    "score": "FlexAttention's score functions",
    "decode": "one query against a cache",
    "between": "odd lengths, head counts and head dims",
    "tile": "the dense shapes, against FlashAttention-2",
    "tile-between": "the odd shapes with no option",
    "float32": "plain and causal",
    "bfloat16": "plain and causal",
    "avx2": "`float32`, with both held to AVX2",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines]) if lines else ""


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def rate(work: float, seconds: float, unit: float) -> str:
    value = work / seconds / unit
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def machine(results: Results) -> str:
    failures = (
        f"`{name}` failed: {case['failed']}" for name, case in results.cases.items() if "failed" in case
    )
    return paragraphs(f"{results.hardware}; {results.software}.", *failures) if results.cases else ""


def summary(results: Results, groups: Sequence[str]) -> str:
    """The geometric mean of each group's ratios, and their range."""

    def cell(group: str, phase: str) -> str:
        ratios = [race.ratio for race in results.group_races(group, phase=phase)]
        return f"**{geometric_mean(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""

    rows = (
        [f"`{group}`: {GROUPS[group]}", str(count), *(cell(group, phase) for phase in PHASES)]
        for group in groups
        if (count := len(results.group_races(group, phase="forward")))
    )
    return table(["Workloads", "Count", "Forward", "Backward"], rows)


def races(results: Results, groups: Sequence[str], unit: float, phases: Sequence[str] = PHASES) -> str:
    def cells(race: Race | None) -> list[str]:
        if race is None:
            return ["", "no peer ran", ""]
        peer = race.fastest_peer
        ours, theirs = (rate(race.work, seconds, unit) for seconds in (race.seconds, peer.seconds))
        return [ours, f"{theirs} {peer}", f"{race.ratio:.2f}"]

    def row(workload: str) -> list[str]:
        by_phase = {race.phase: race for race in results.races(workload)}
        figures = (cell for phase in phases for cell in cells(by_phase.get(phase)))
        return [workload, results.cases[workload]["sizes"], *figures]

    figures = (title for phase in phases for title in (phase.capitalize(), "Fastest peer", "Ratio"))
    rows = (row(workload) for group in groups for workload in results.group(group))
    return table(["Workload", "Sizes", *figures], rows)


def shares_of_limits(results: Results) -> dict[str, dict[str, float]]:
    """By step and timed layer. A limit is the time of the bytes or of the products, plus one launch."""
    if not (copy := results.group("limit").get("limit/copy")):
        return {}

    def shares(case: Record) -> dict[str, float]:
        limit = (
            max(case["bytes"] * copy["seconds"] / copy["work"], case["flops"] / BEST_FLOPS) + LAUNCH_SECONDS
        )
        return {layer: limit / seconds for layer, seconds in case["seconds"].items()}

    return {name: shares(case) for name, case in results.group("step").items()}


def serving(results: Results) -> str:
    if not (shares := shares_of_limits(results)):
        return ""

    def row(name: str) -> list[str]:
        case = results.cases[name]
        cells = (f"{case['seconds'][layer] * 1e6:.1f} ({share:.2f})" for layer, share in shares[name].items())
        return [name, case["what"], case["sizes"], *cells]

    copy = results.cases["limit/copy"]
    speed = rate(copy["work"], copy["seconds"], 1e9)
    header = ["Step", "Requests", "Heads, dim, page", "First layer, µs", "With its work list, µs"]
    copied = f"A plain copy of 1 GiB moves {speed} GB/s, reads and writes together."
    return paragraphs(copied, table(header, map(row, shares)))


def derivatives(results: Results) -> str:
    rows = (
        [name, case["sizes"], *(f"{seconds * 1e6:,.0f}" for seconds in case["seconds"].values())]
        for name, case in results.group("derivative").items()
    )
    return table(["Case", "Sizes", "Regard, µs", "PyTorch unfused, µs"], rows)


def host_time(results: Results) -> str:
    rows = (
        [name, f"`{call}`", f"{seconds * 1e6:.1f}", f"{c['torch'] * 1e6:.1f}", f"{seconds / c['torch']:.2f}"]
        for name, c in results.group("host").items()
        for call, seconds in c.items()
        if call != "torch"
    )
    return table(["Case", "Regard's call", "Regard, µs", "PyTorch, µs", "Regard's time over PyTorch's"], rows)


def whole_models(results: Results) -> str:
    rows = (
        [name, who, rate(case["tokens"], seconds, 1), f"{case['seconds']['sdpa'] / seconds:.2f}"]
        for name, case in results.group("whole").items()
        for who, seconds in case["seconds"].items()
    )
    return table(["Case", "Attention", "Tokens a second", "Speed over `sdpa`'s"], rows)


def max_logit(results: Results) -> str:
    rows = (
        [name, f"{c['without'] * 1e6:,.0f}", f"{c['with'] * 1e6:,.0f}"]
        for name, c in results.group("max-logit").items()
    )
    return table(["Case", "Without, µs", "With `return_max_logit`, µs"], rows)


def compiling(results: Results) -> str:
    rows = (
        [name, kernels, *(f"{seconds[phase]:.2f}" for phase in PHASES)]
        for name, case in results.group("compile").items()
        for kernels, seconds in case.items()
    )
    return table(["Case", "Kernels", "First forward, s", "First backward, s"], rows)


def eight_bit_errors(results: Results) -> str:
    rows = (
        [name.removeprefix("error/"), inputs, *(f"{percent:.1f}" for percent in errors.values())]
        for name, case in results.group("error").items()
        for inputs, errors in case.items()
    )
    return table(["Source", "Inputs", '`precision="8bit"`', "e4m3", "e4m3, less the inputs' rounding"], rows)


def memory(*devices: Results) -> str:
    rows = (
        [
            name,
            f"`{c['backend']}`",
            f"{c['extra bytes'] / 1e6:,.0f}",
            f"{c['extra bytes'] / c['q bytes']:.2f}",
        ]
        for results in devices
        for name, c in results.group("memory").items()
    )
    return table(["Case", "Back end", "MB", "As a multiple of q"], rows)


def ring(results: Results) -> str:
    texts = []
    for case in results.group("ring").values():
        seconds, ranks = case["seconds"], case["ranks"]
        rows = ([who, *(f"{t * 1e3:,.1f}" for t in (*times, sum(times)))] for who, times in seconds.items())
        forward, backward = seconds["busiest rank"]
        excess = (forward + backward) * ranks / sum(seconds["one device"])
        sent_per_second = case["kv bytes of a rank"] * ranks * max(1 / forward, 3 / backward)
        tokens_per_bandwidth = case["tokens"] / ranks * sent_per_second
        links = (
            [f"{name}, {speed / 1e9:.0f} GB/s", f"{round(tokens_per_bandwidth / speed, -2):,.0f}"]
            for name, speed in LINKS.items()
        )
        texts += [
            table([f"{case['tokens']:,} tokens", "Forward, ms", "Backward, ms", "Both, ms"], rows),
            f"The busiest of {ranks} ranks takes **{excess:.2f}** times its even share of one device's time.",
            table(["Link, one way", "Sending hides above this many tokens a rank"], links),
        ]
    return paragraphs(*texts)


def cpu_limits(results: Results) -> str:
    """Each limit, and the share of it that the workloads bound by it reach."""
    limits = {
        "float32": ("float32 multiply-adds", "float32", "GFLOP/s"),
        "bfloat16": ("bfloat16 multiply-adds", "bfloat16", "GFLOP/s"),
        "avx2": ("float32 multiply-adds", "avx2", "GFLOP/s"),
        "read": ("a plain read of 1 GiB", "decode", "GB/s"),
    }

    def row(name: str, what: str, group: str, unit: str) -> list[str]:
        limit = results.cases[f"limit/{name}"]
        best = limit["work"] / limit["seconds"]
        shares = ([r.work / r.seconds / best for r in results.group_races(group, phase=p)] for p in PHASES)
        return [
            f"{what}, `{limit['isa']}`" if "isa" in limit else what,
            f"{rate(best, 1, 1e9)} {unit}",
            f"`{group}`",
            *(f"{min(share):.0%} to {max(share):.0%}" if share else "" for share in shares),
        ]

    rows = (row(name, *limit) for name, limit in limits.items() if f"limit/{name}" in results.group("limit"))
    return table(["Limit", "Measured", "Workloads", "Forward reaches", "Backward reaches"], rows)
