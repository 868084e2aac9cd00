"""Runs mypy and pyright on `usage.py` and `type_errors.py`."""

import sys

import pytest

from tests.shell import ROOT, Shell


@pytest.mark.parametrize(
    ("command", "success"),
    [
        ("mypy tests/typing/usage.py tests/typing/type_errors.py", "no issues found in 2 source"),
        ('basedpyright --project tests/typing --pythonpath "$PYTHON"', "0 errors, 0 warnings"),
    ],
    ids=["mypy", "pyright"],
)
def test_user_code_gets_exact_types_and_its_type_errors_are_reported(command, success):
    with Shell(ROOT, PYTHON=sys.executable) as shell:
        assert success in shell.run(command)
