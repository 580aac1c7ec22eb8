"""Runs a tiny model of each transformers family on Regard, beside its eager attention.

    python tests/python/sweep.py [FAMILY ...]

Each trial is equal to eager attention with every document run alone, or is refused with the cause. Anything
else is a fault. A trial that eager attention itself cannot run does not count.

Where transformers' own implementations disagree, SDPA's result is right too. Eager attention gives a padded
query that sees no key the mean of all values, future ones included, and adds a boolean mask to its scores.
"""

import collections
import contextlib
import re
import sys
import warnings
import zlib
from functools import partial
from unittest import mock

import torch
import transformers
from families import FAMILIES, build, candidate_inputs, eager_models
from models import generated_in_batches

import regard.transformers
from regard.torch import _attention

EQUAL, AS_SDPA, REFUSED, FAULT = "equal", "equal to SDPA", "refused", "FAULT"
TOLERANCE = 1e-3  # of the largest output. Rounding stays below 1e-4, and a leak is above 1e-2
LAST_DOCUMENT = 6  # tokens


def _is_tokenwise(name):
    return name.endswith("input_ids") or name == "mm_token_type_ids"


def _output(model, inputs):
    torch.manual_seed(0)  # some models draw noise in evaluation too
    outputs = model(**inputs)
    outputs = outputs.values() if isinstance(outputs, dict) else outputs
    return next(x for x in outputs if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim > 1)


def _padding(inputs, side):
    name = next(name for name in ("input_ids", "input_values", "input_features") if name in inputs)
    mask = torch.ones(inputs[name].shape[:2], dtype=torch.long)
    assert mask.shape[1] > 1
    mask[1, : 3 if name == "input_ids" else mask.shape[1] // 4] = 0
    return mask if side == "left" else mask.flip(1)


def plain(model, inputs, _):
    return _output(model, inputs)


def padded(side, model, inputs, _):
    mask = _padding(inputs, side)
    blanked = {"input_ids": inputs["input_ids"] * mask} if "input_ids" in inputs else {}
    out = _output(model, inputs | blanked | {"attention_mask": mask})
    return out[mask.bool()] if out.shape[:2] == mask.shape else out


def packed(by, model, inputs, alone):
    """Each row ends in a second document, of text."""
    batch, length = inputs["input_ids"].shape
    cut = length - LAST_DOCUMENT
    positions = torch.cat([torch.arange(cut), torch.arange(LAST_DOCUMENT)]).expand(batch, -1)
    if alone:
        first = {name: x[:, :cut] if _is_tokenwise(name) else x for name, x in inputs.items()}
        second = {name: x[:, cut:] for name, x in inputs.items() if _is_tokenwise(name)}
        parts = zip((first, second), positions.split([cut, LAST_DOCUMENT], 1), strict=True)
        out = torch.cat([_output(model, part | {"position_ids": at}) for part, at in parts], 1)
        assert out.shape[:2] == (batch, length)
        return out
    inputs = inputs | {"position_ids": positions}
    if by == "offsets":
        starts = [row * length + start for row in range(batch) for start in (0, cut)]
        offsets = torch.tensor([*starts, batch * length], dtype=torch.int32)
        inputs |= {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": cut,
            "max_length_k": cut,
        }
    return _output(model, inputs | ({"use_cache": False} if by == "positions, no cache" else {}))


def generated(cache, model, inputs, _):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    if "input_ids" in inputs:
        inputs["attention_mask"] = _padding(inputs, "left")
    settings = {
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "do_sample": False,
        "num_beams": 1,
        "pad_token_id": 0,
    }
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    torch.manual_seed(0)
    return torch.stack(model.generate(**inputs, **settings, **cache).logits)


def batched(model, inputs, alone):
    """The log-probability of each new token, for prompts of two lengths."""
    assert inputs.keys() == {"input_ids"}
    assert model.can_generate()
    prompts = [inputs["input_ids"][0].tolist() * 2, inputs["input_ids"][1, :3].tolist()]
    if not alone:
        return torch.tensor([result.logprobs for result in generated_in_batches(model, prompts, 3)])
    found = []
    for prompt in prompts:
        for _ in range(3):
            best = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0).max(0)
            found.append(best.values)
            prompt.append(int(best.indices))
    return torch.stack(found).view(2, 3)


def compiled(trial, model, inputs, is_reference):
    torch.compiler.reset()
    return trial(model if is_reference else torch.compile(model, backend="aot_eager"), inputs, is_reference)


TRIALS = {
    "plain": plain,
    **{f"padded on the {side}": partial(padded, side) for side in ("left", "right")},
    **{f"packed by {by}": partial(packed, by) for by in ("positions", "positions, no cache", "offsets")},
    "generate": partial(generated, {}),
    "generate, static cache": partial(generated, {"cache_implementation": "static"}),
    "generate_batch": batched,
}
COMPILED_TRIALS = {
    f"compiled, {name}": partial(compiled, TRIALS[name])
    for name in ("padded on the left", "packed by positions")
}


def working_model(family):
    """With the richest inputs that it takes, and with text alone if that works too."""
    for model, config in eager_models(family):
        found = {}
        for inputs in candidate_inputs(model):
            kind = "text" if all(map(_is_tokenwise, inputs)) else "media"
            with contextlib.suppress(Exception):
                if kind not in found and _output(model, inputs).isfinite().all():
                    found[kind] = inputs
        if found:
            return model, config, found
    return None


def _verdict(error):
    text = str(error).strip().partition("\n")[0]
    names_cause = isinstance(error, (ValueError, RuntimeError)) and 'attn_implementation="regard"' in text
    return (REFUSED, text) if names_cause else (FAULT, f"{type(error).__name__}: {text}")


def _judge(trial, model, inputs, reference):
    expected = trial(reference, inputs, True)
    try:
        actual = trial(model, inputs, False)
    except Exception as error:  # noqa: BLE001
        return _verdict(error)
    if actual.shape != expected.shape:
        return FAULT, f"shape {list(actual.shape)}, not {list(expected.shape)}"
    finite = expected.isfinite()
    error = float((actual - expected)[finite].abs().max() / expected[finite].abs().max())
    return (EQUAL, "") if error <= TOLERANCE else (FAULT, f"differs by {error:.1e}")


def _copy(eager, config, implementation):
    model = build(type(eager), config, implementation)
    model.load_state_dict(eager.state_dict())
    return model


@torch.no_grad()
def sweep(family, trials=TRIALS):
    """Each trial's verdict and its reason, or None if no model of the family can be built and run."""
    regard.transformers.register()
    if (working := working_model(family)) is None:
        return None
    eager, config, found = working
    try:
        model = _copy(eager, config, "regard")
    except Exception as error:  # noqa: BLE001
        return {"loading": _verdict(error)}
    verdicts = {}
    spy = mock.patch.object(_attention, "attend", wraps=_attention.attend)
    with spy as attention, contextlib.suppress(Exception):
        plain(model, next(iter(found.values())), False)
        if not attention.called:
            verdicts["loading"] = FAULT, "Regard never ran"
    for kind, inputs in found.items():
        for name, trial in trials.items():
            with contextlib.suppress(Exception):
                verdicts[f"{kind}, {name}"] = verdict = _judge(trial, model, inputs, eager)
                disputed = verdict[0] == FAULT and "packed" not in name
                if disputed and _judge(trial, model, inputs, _copy(eager, config, "sdpa"))[0] == EQUAL:
                    verdicts[f"{kind}, {name}"] = AS_SDPA, "eager attention and SDPA disagree"
    return verdicts


def sampled(one_in):
    """The same families on every run, whichever others transformers adds."""
    return [family for family in FAMILIES if zlib.crc32(family.encode()) % one_in == 0]


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts, causes, unbuilt = collections.Counter(), collections.defaultdict(set), []
    for family in families:
        verdicts = sweep(family, TRIALS | (COMPILED_TRIALS if family in sampled(25) else {}))
        if verdicts is None:
            unbuilt.append(family)
            continue
        tally = collections.Counter(verdict for verdict, _ in verdicts.values())
        counts += tally
        counts["of all those, compiled"] += sum("compiled" in name for name in verdicts)
        print(family, dict(tally), flush=True)
        for name, (verdict, reason) in verdicts.items():
            if verdict == FAULT:
                print(f"  {FAULT} {family}, {name}: {reason}", flush=True)
            elif verdict != EQUAL:
                causes[re.sub(r"\b(?!AttentionInterface|SDPA)\w*[A-Z]\w*[A-Z]\w*", "X", reason)].add(family)
    print(f"\nBuilt {len(families) - len(unbuilt)} of {len(families)} families. Trials: {dict(counts)}")
    for cause, refused in causes.items():
        print(f"\n{len(refused)} families: {cause}\n  {' '.join(sorted(refused))}")
    print(f"\nNot built: {' '.join(unbuilt)}")
    return counts[FAULT] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or FAMILIES))
