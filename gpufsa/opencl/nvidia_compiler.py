"""A script that turns OpenCL C on its input into PTX on its output. It needs only the standard library.

Its arguments are NVIDIA's compiler library, and the options as one string.
"""

import ctypes
import sys


def main(library: str, options: str) -> int:
    source, log, ptx = sys.stdin.buffer.read(), ctypes.c_char_p(), ctypes.c_char_p()
    text, length = ctypes.byref(ctypes.c_char_p(source)), ctypes.byref(ctypes.c_size_t(len(source)))
    compile_program = ctypes.CDLL(library).NvCliCompileProgram
    failed = compile_program(text, 1, length, options.encode(), ctypes.byref(log), ctypes.byref(ptx))
    sys.stderr.buffer.write(log.value or b"")
    sys.stdout.buffer.write(ptx.value or b"")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
