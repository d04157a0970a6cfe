from cli_fixtures import cli, write  # noqa: F401
