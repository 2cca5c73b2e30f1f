"""Calls the `opgraph` command in this process."""

import json
import shlex
from pathlib import Path

from click.testing import CliRunner

from opgraph.cli import main


def call(line, status=0):
    """`line` is what follows `opgraph`, as in a shell."""
    result = CliRunner().invoke(main, shlex.split(line, comments=True), catch_exceptions=False)
    assert result.exit_code == status, f"{line}\n{result.output}"
    assert "a fault in opgraph itself" not in result.stderr
    return result


def shell(line):
    """What a whole command line prints. It may end in `> FILE`."""
    line, _, target = line.partition(" > ")
    assert line.startswith("opgraph ")
    result = call(line.removeprefix("opgraph "))
    if target:
        Path(target.split()[0]).write_bytes(result.stdout_bytes)
    return result.stdout


def report(line, status=0):
    return json.loads(call(f"{line} --json", status).stdout)
