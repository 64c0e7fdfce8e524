"""With --forbid-skips, a test fails if it is skipped for want of something that CI can install. PYTEST_DONT_REWRITE"""

import pytest

from tests.support.shared import ROOT

NO_GPU = "needs a CUDA GPU"


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail on any skip but that for a missing GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if report.skipped and config.getoption("--forbid-skips"):
        reason = str(getattr(report, "wasxfail", None) or report.longrepr[-1]).removeprefix("Skipped: ")
        # Third-party input cannot be installed. Where its folder is there, no file of it may be missing.
        lacks_input = reason.startswith("needs ../shared/") and not (ROOT.parent / "shared").exists()
        if reason != NO_GPU and not lacks_input:
            report.outcome, report.longrepr = "failed", f"--forbid-skips: the test was skipped: {reason}"
    return report
