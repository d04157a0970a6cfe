from cli_fixtures import cli, layers, model, write  # noqa: F401
