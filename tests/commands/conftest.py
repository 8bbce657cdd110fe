"""The three commands, called in this process."""

from importlib import import_module
from typing import NamedTuple

import pytest


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        """The standard output of a command that must have worked."""
        assert self.status == 0, self.err
        return self.out

    def refused(self, status=1):
        """The message of a command that must have been refused."""
        assert self.status == status, self.out + self.err
        return self.err


def _command(name):
    @pytest.fixture(name=name)
    def fixture(capsys):
        def call(*arguments):
            try:
                status = import_module(f"nncompiler.cli.{name}").main(list(map(str, arguments)))
            except SystemExit as exit:
                status = exit.code
            return Result(status, *capsys.readouterr())

        return call

    return fixture


nncompile, nnprofile, nnrun = map(_command, ("nncompile", "nnprofile", "nnrun"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
