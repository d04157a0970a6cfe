import pytest
from cli_fixtures import cli  # noqa: F401


@pytest.fixture
def run(cli):  # noqa: F811
    """Runs a command that must end with this code."""

    def run(*arguments, exits=0):
        result = cli(*arguments)
        assert result.code == exits, result.err
        return result

    return run
