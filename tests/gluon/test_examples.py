import re
import runpy
import subprocess
import sys
from pathlib import Path

from numpy.testing import assert_allclose

import opreg
from opreg import np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_quickstart_reaches_its_accuracy():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "quickstart.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "cpu(0) and cpu(1)" in done.stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) >= 96


def test_decoding_uses_one_graph_and_agrees_with_a_full_pass():
    example, traced = runpy.run_path(EXAMPLES / "gpt2.py"), []

    class Counted(example["GPT2"]):
        def forward(self, tokens, *rest):
            traced.append(tokens.shape)
            return super().forward(tokens, *rest)

    opreg.random.seed(0)
    net = Counted(vocabulary=50, context=16, width=8, heads=2, layers=2)
    net.initialize(opreg.init.Normal(1))
    net.hybridize(compile="never")
    steps = []
    with net.register_forward_hook(lambda block, inputs, logits: steps.append(logits)):
        text = [1, 2, 3, *example["generate"](net, [1, 2, 3], 9, temperature=10)]
    assert traced == [(1, 3), (1, 1)]
    assert_allclose(np.concat(steps, axis=1), net(np.asarray([text[:-1]])), atol=1e-4)
