import re
from pathlib import Path

import opreg
from cli import plugin_sources
from opreg.backend import REQUIRED_PRIMITIVES
from opreg.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def test_ops_lists_every_op(capsys):
    assert main(["ops"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == opreg.list_ops()


def test_ops_describes_one(capsys):
    assert main(["ops", "bitwise_left_shift"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("bitwise_left_shift(x1, x2, /)\n")
    assert "dtypes:    int8, int16, int32, int64, uint8, uint16, uint32, uint64\n" in text
    assert "required primitive" in text
    assert "cpu_numpy: native" in text


def test_an_unknown_op_gets_a_suggestion(capsys):
    assert main(["ops", "tanhh"]) == 1
    assert "did you mean 'tanh'" in capsys.readouterr().err


def test_the_reference_page_is_current(sandbox):
    sandbox.add_plugin("faulty_ops", plugin_sources.OPS)
    sandbox.add_plugin("devices", plugin_sources.BACKENDS)
    is_current = sandbox.opreg("ops", "--markdown").stdout == (DOCS / "ops.md").read_text("utf-8")
    assert is_current, "run: opreg ops --markdown > docs/ops.md"


def test_the_backend_guide_gives_each_required_primitives_signature():
    guide = (DOCS / "ship-a-backend.md").read_text(encoding="utf-8")
    for name in REQUIRED_PRIMITIVES:
        assert f"`{opreg.get_op(name)._signature}`".replace(", /", "") in guide


def test_info_says_why_anything_is_unavailable(sandbox):
    sandbox.add_plugin("devices", plugin_sources.BACKENDS, "[[tolerances]]")
    sandbox.add_plugin("broken", plugin_sources.BROKEN)
    process = sandbox.opreg("info")
    assert process.returncode == 0
    assert re.search("'broken'.*failed to load: ImportError: libacme.so", process.stdout)
    assert "unplugged\n    unavailable: the cable is out" in process.stdout
    assert "cpu_numpy\n    devices: cpu(0)" in process.stdout
    assert "unknown key 'tolerances'" in process.stdout
