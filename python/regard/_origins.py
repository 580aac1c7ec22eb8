"""Makes a shard of a call see the whole call's batch and head indices.

Dropout and score functions depend on those indices, but a shard's own start at 0.
"""

from regard._arguments import Options


def knows_place(options: Options, *axes: str) -> bool:
    """Whether the result depends on the index along any of these axes: "batch" or "head"."""
    return bool(options["dropout_p"]) or any(axis in (options["score_function"] or "") for axis in axes)


def at_origin(options: Options, batch: int, head: int) -> Options:
    """The options for the shard that starts at this batch entry and this head."""
    first_batch, first_head, *tokens = options["dropout_origin"]
    moved = {"dropout_origin": (first_batch + batch, first_head + head, *tokens)}
    if not options["score_function"]:
        return options | moved
    # Each `batch` or `head` node is followed by two more that add the start, so later nodes get new numbers.
    nodes: list[str] = []
    renumbered: dict[int, str] = {}

    def operand(word: str) -> str:
        """Leaves a word that names no earlier node as it is, for the library to refuse."""
        return renumbered.get(int(word), word) if word.removeprefix("-").isdecimal() else word

    for number, node in enumerate(options["score_function"].split(";")):
        name, *words = node.split() or [""]
        operands = words if name in ("real", "integer") else map(operand, words)
        nodes.append(" ".join([name, *operands]))
        if start := {"batch": batch, "head": head}.get(name):
            nodes += [f"integer {start}", f"add {len(nodes) - 1} {len(nodes)}"]
        renumbered[number] = str(len(nodes) - 1)
    return options | moved | {"score_function": ";".join(nodes)}
