"""Handing the layers that the device cannot run to onnxruntime."""


def split(*args):
    raise NotImplementedError
