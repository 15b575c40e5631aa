from gbn_cli.arguments import add_evaluation_flags  # noqa: F401
