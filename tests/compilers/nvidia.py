"""Compile the families for NVIDIA's GPUs to PTX, with no GPU. Inline PTX is passed on unchecked."""

from concurrent.futures import ThreadPoolExecutor

from gpufsa.opencl import hopper
from tests.compilers.toolchains import debian_tree, default_folder
from tests.workloads.kernels.test_tensor_cores import sources_for_hopper


def main():
    root = debian_tree(
        default_folder(), "nvidia", "trixie", "amd64", "libnvidia-nvvm4", areas="main contrib non-free"
    )
    library = str(max(root.rglob("libnvidia-nvvm.so.*.*")))
    sources = sources_for_hopper(0, []) | sources_for_hopper(1, [])
    with ThreadPoolExecutor() as pool:
        programs = pool.map(
            lambda source: hopper.ptx(source, ["-cl-std=CL1.2", "-w"], library), sources.values()
        )
        for name, program in zip(sources, programs, strict=True):
            assert f".entry {name}(".encode() in program, name
    print(f"{len(sources)} kernels compiled.")


if __name__ == "__main__":
    main()
