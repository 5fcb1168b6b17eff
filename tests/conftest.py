import os

import pytest

import opreg

# Two devices for the OpenCL tests. PoCL reads this once, when any test first looks for devices.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")


@pytest.fixture(autouse=True)
def _seeded():
    opreg.random.seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_in_ci((yield))


def _no_skip_in_ci(report):
    """CI installs everything, so a skip there is a check that silently stopped running."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped under CI: {report.longrepr[-1]}"
    return report
