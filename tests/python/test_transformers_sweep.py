"""A sample of the sweep over transformers' families."""

from sweep import EQUAL, FAULT, sampled, sweep


def test_each_family_equals_eager_attention_or_names_the_cause():
    families = sampled(40)
    trials = {(family, name): x for family in families for name, x in (sweep(family) or {}).items()}
    assert {trial: reason for trial, (verdict, reason) in trials.items() if verdict == FAULT} == {}
    served = {family for (family, _), (verdict, _) in trials.items() if verdict == EQUAL}
    assert len(served) > len(families) / 3
