"""Discovery, in fresh interpreters with plugins of this test's making."""

import os
import subprocess
import sys
import textwrap

import pytest

GOOD = """
import opreg
twice = opreg.composite("good.twice")(lambda x: x * 2)
ONE = opreg.np.ones(1) + 0  # Calling an op while being imported must not hide this plugin.
def opreg_operators():
    return [twice]
"""
OLD_BACKEND = """
import opreg_cpu_numpy
class Old(opreg_cpu_numpy.CpuBackend):
    name, device_type, contract_version = "old", "bad", 99
def opreg_backends():
    return [Old()]
"""
CLASH = """
import opreg
def opreg_operators():
    return [opreg.composite(name)(lambda x: x) for name in ("bad.own", "add")]
"""


def run_with(folder, plugins, script):
    for module, source in plugins.items():
        (folder / f"{module.replace('.', '/')}.py").write_text(source)
        name = module.partition(".")[0]
        info = folder / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[opreg]\n{name} = {module}\n")
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libbad.so is missing')", "libbad.so is missing"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def opreg_operators(): return [print]", "only an op or a Backend"),
        ("def opreg_ops(): return []", "defines neither"),
        (OLD_BACKEND, "contract version 99"),
        (CLASH, "both plugin 'ops' (opreg_ops.plugin) and plugin 'bad'"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing_else(tmp_path, source, cause):
    script = """
        import good, opreg
        assert opreg.get_op("good.twice")(opreg.np.ones(1) + 1).item() == 4
        assert "bad.own" not in opreg.list_ops()
        try:
            opreg.np.ones(1, device=opreg.Context("bad"))
        except opreg.errors.PluginError as error:
            print(error)
    """
    said = run_with(tmp_path, {"bad": source, "good": GOOD}, script)
    assert "plugin 'bad'" in said
    assert cause in said


def test_importing_loads_no_plugin_and_first_calls_may_race(tmp_path):
    script = """
        import sys, threading, opreg
        assert not {"opreg_ops", "opreg.np", "opreg.gluon", "opreg.graph"} & set(sys.modules)
        from concurrent.futures import ThreadPoolExecutor
        together = threading.Barrier(16)
        def first(n):
            together.wait()
            if n % 3 == 0:
                assert "add" in opreg.list_ops()
            return int((opreg.np if n % 2 else opreg.nd).ones(1) * n)
        print(sum(ThreadPoolExecutor(16).map(first, range(16))), "cupy" in sys.modules)
    """
    assert run_with(tmp_path, {}, script).split() == ["120", "False"]


def test_a_hook_may_use_the_registry(tmp_path):
    source = """
import opreg
def opreg_operators():
    add = opreg.get_op("add")
    return [opreg.composite("acme.twice")(lambda x: add(x, x))]
"""
    script = "import opreg; print(opreg.get_op('acme.twice')(opreg.np.ones(1)).item())"
    assert run_with(tmp_path, {"acme": source}, script).split() == ["2.0"]


def test_a_package_that_calls_an_op_on_import_while_another_thread_loads_plugins(tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme" / "__init__.py").write_text("""
import sys, threading, opreg
loader = threading.Thread(target=lambda: print("acme.twice" in opreg.list_ops()))
loader.start()
while "opreg_ops.plugin" not in sys.modules:
    loader.join(0.01)
ONE = opreg.np.ones(1) + 0
twice = opreg.composite("acme.twice")(lambda x: x * 2)
""")
    source = "from acme import twice\ndef opreg_operators(): return [twice]"
    script = "import acme; acme.loader.join()"
    assert run_with(tmp_path, {"acme.plugin": source}, script).split() == ["True"]
