"""The entry point that every pytest loads. Until it is asked for, it imports nothing."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("reprokit")
    group.addoption(
        "--reprokit",
        action="store_true",
        help="Check each test's compiled calls against eager, and attach a repro where one diverges.",
    )
    group.addoption(
        "--reprokit-output", default="reprokit_out", metavar="DIR", help="For the repros. Default: reprokit_out."
    )
    group.addoption(
        "--reprokit-time-limit", type=float, metavar="SECONDS", help="Stop reducing each failure after this long."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start before any conftest.py, which may compile a model as it is imported."""
    if early_config.known_args_namespace.reprokit:
        _start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("reprokit"):  # a plugin that a conftest.py names is loaded too late for the hook above
        _start(config)


def _start(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("reprokit-checks"):
        from reprokit.commands.suite.checks import SuiteChecks
        from reprokit.commands.suite.summary import Summary

        config.pluginmanager.register(checks := SuiteChecks(config), "reprokit-checks")
        config.pluginmanager.register(Summary())
        config.add_cleanup(checks.close)
