from gbn_cli.commands import *  # noqa: F403
