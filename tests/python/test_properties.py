"""Every back end, `reference` included, against the oracle on drawn combinations of options."""

from functools import partial

import pytest
from accuracy import LEARNED, check_attention
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import refusal_of

import regard
from regard.torch import attention, explain


@settings(max_examples=300)
@given(data=st.data())
def test_any_legal_call_meets_the_accuracy_rule(backend, data):
    name, device = backend
    call = data.draw(calls(device, patterns=data.draw(st.sampled_from([False, False, True]))))
    # This variant interprets a function. Compiling for each call that is drawn would take minutes.
    call["backend"] = "tile:general" if name == "tile" and "score_function" in call else name
    if explain(**call).backend is None:
        assert name == "hopper", "every other back end covers every call"
        with pytest.raises(regard.Unsupported):
            attention(**call)
        return
    some = st.lists(st.sampled_from(LEARNED), unique=True)
    learned = () if "page_table" in call else data.draw(st.just(LEARNED) | some)
    check = partial(check_attention, **call, lse_gradient=data.draw(st.booleans()))
    if refusal := refusal_of(check, learned=learned):
        assert name == "hopper"
        assert "no kernel for relative_bias" in refusal, "its backward takes fewer terms beside that"
        check(learned=())
