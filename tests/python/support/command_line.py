"""Runs the refleet program and reads its output."""

import re
import subprocess


def refleet(*arguments):
    command = ["refleet", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def assert_fails(result, message):
    assert result.returncode in (1, 105)
    assert re.search(message, result.stderr), result.stderr
    assert not result.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]
