import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["not extra", pytest.param("extra", marks=pytest.mark.extra)])
def test_the_device_tests_pass_on_the_simulated_device(marks):
    """In a process of their own, since a device cannot be taken out of torch again."""
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-m",
            marks,
            "tests/devices",
        ],
        env=os.environ | {"SITE_INTERP_TEST_DEVICE": "simulated"},
        cwd=os.path.dirname(os.path.dirname(__file__)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
