"""SciPy and scikit-learn compute on opreg arrays. Their dispatch is switched on before import."""

import os
import subprocess
import sys

SCRIPT = """
import numpy, scipy.special, scipy.stats, sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import MinMaxScaler

import opreg
from opreg import np


def check(found, expected):
    assert isinstance(found, opreg.NDArray), type(found)
    numpy.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-6, atol=1e-8)


data = numpy.random.default_rng(0).normal(size=(5, 7))
for function in (scipy.special.logsumexp, scipy.special.softmax, scipy.stats.zscore):
    check(function(np.asarray(data), axis=1), function(data, axis=1))

x = np.asarray(data)
x.attach_grad()
with opreg.autograd.record():
    total = scipy.special.logsumexp(x, axis=1)
total.backward()
check(x.grad, scipy.special.softmax(data, axis=1))

images, labels = load_digits(return_X_y=True)
fits = [
    lambda x, y: LinearDiscriminantAnalysis().fit(x, y).predict(x),
    lambda x, y: PCA(5, svd_solver="full").fit_transform(x),
    lambda x, y: Ridge(solver="svd").fit(x, y).predict(x),
    lambda x, y: MinMaxScaler().fit_transform(x),
]
for fit in fits:
    expected = fit(images, labels)
    with sklearn.config_context(array_api_dispatch=True):
        check(fit(np.asarray(images), np.asarray(labels)), expected)
with sklearn.config_context(array_api_dispatch=True):
    assert accuracy_score(np.asarray([1, 2, 3, 4]), np.asarray([1, 2, 3, 0])) == 0.75
"""


def test_results_match_those_on_numpy():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
