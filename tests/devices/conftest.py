import os
import subprocess
import sys

import pytest


@pytest.fixture
def python():
    """Runs Python in a fresh process, and returns what it printed."""

    def run(*arguments, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | environment,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
