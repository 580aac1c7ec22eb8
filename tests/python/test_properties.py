"""Every back end, `reference` included, against the oracle on drawn combinations of options."""

import pytest
from accuracy import LEARNED, check_attention
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st

import regard
from regard.torch import attention, explain


@settings(max_examples=300)
@given(data=st.data())
def test_any_legal_call_meets_the_accuracy_rule(backend, data):
    name, device = backend
    call = data.draw(calls(device, patterns=data.draw(st.sampled_from([False, False, True])))) | {
        "backend": name
    }
    if explain(**call).backend is None:
        assert name == "hopper", "every other back end covers every call"
        with pytest.raises(regard.Unsupported):
            attention(**call)
        return
    some = st.lists(st.sampled_from(LEARNED), unique=True)
    learned = () if "page_table" in call else data.draw(st.just(LEARNED) | some)
    check_attention(**call, learned=learned, lse_gradient=data.draw(st.booleans()))
