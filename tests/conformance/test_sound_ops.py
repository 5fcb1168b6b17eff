import os

import pytest

from conformance import planted_backends, sound_ops
from opreg import conformance

# Each seed takes several seconds in all, so OPREG_SEEDS=20 asks for the full set.
SEEDS = range(int(os.environ.get("OPREG_SEEDS", "2")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", sound_ops.OPS)
def test_a_sound_op_passes(name, seed):
    report = conformance.check(sound_ops.OPS[name], seed=seed)
    assert report.ok, report


@pytest.mark.parametrize("cls", [planted_backends.Sound, planted_backends.SinglePrecision])
def test_a_sound_backend_passes(cls):
    with planted_backends.installed(cls) as context:
        reports = [conformance.check_backend(context)]
        reports += [
            conformance.check(op, context) for op in ("multiply", sound_ops.OPS["rms_norm"])
        ]
    assert all(reports), reports
    assert [report.how for report in reports] == ["native", "native", "decomposed"]
