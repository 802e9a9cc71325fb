"""The `hotseat` command in this process, which spares a test the second that a new one takes to start."""

from typer.testing import CliRunner

from hotseat_operator.cli.main import app


def hotseat(*arguments, input=None, **environment):
    """A variable that is None is unset. An error that the command does not report is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), input, environment, catch_exceptions=False)
