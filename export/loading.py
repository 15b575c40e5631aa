from gbn_cli.loading import *  # noqa: F403
