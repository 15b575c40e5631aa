from gbn_cli.arguments import *  # noqa: F403
