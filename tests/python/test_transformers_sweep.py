"""A sample of the sweep over transformers' families."""

import pytest
from sweep import FAULT, sampled, sweep


@pytest.mark.parametrize("family", sampled(25))
def test_a_family_equals_eager_attention_or_names_the_cause(family):
    verdicts = sweep(family)
    assert verdicts
    assert {name: reason for name, (verdict, reason) in verdicts.items() if verdict == FAULT} == {}
