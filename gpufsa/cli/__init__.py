"""The commands, one module each.

They reach the rest of the package through `gpufsa`'s lazy names or import it inside
functions, so that `--help` does not wait for onnx and pyopencl.
"""
