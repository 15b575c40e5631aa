"""The part of gbn-keras that needs no Keras, so that `--help` and ONNX files never wait for it.

Nothing here is public.
"""
