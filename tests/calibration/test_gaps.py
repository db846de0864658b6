"""Heavy SLPs beyond negligible values of a count, over several seeds."""

import pytest

from checks import assert_evidence
from upix import infer

from .gap_models import GAP_MODELS


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("create_model", GAP_MODELS)
def test_default_finds_the_heavy_slp(create_model, seed):
    model, log_evidence = create_model()
    result = infer(model, seed=seed)
    assert result.converged
    assert_evidence(result, log_evidence)
