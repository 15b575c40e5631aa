"""What all commands share: exit statuses, flags, and opening a MODEL argument.

Nothing here is public. Importing it loads no Keras, so that `--help` answers at once.
"""
