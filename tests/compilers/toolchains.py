"""GPU compilers that run without their hardware, unpacked in a folder. Nothing is installed on the system."""

import os
import shutil
import subprocess
from pathlib import Path

MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def conda_prefix(tools, name, *packages):
    """An environment of packages from conda-forge."""
    prefix = tools / name
    if not (prefix / "ready").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        command = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
        subprocess.run([*command, *packages], check=True, stdout=subprocess.DEVNULL)
        (prefix / "ready").touch()
    return prefix


def debian_tree(tools, name, suite, architecture, *packages, areas="main"):
    """A root folder with some packages of a Debian suite, and all that they depend on."""
    root = tools / f"{name}-{suite}-{architecture}"
    if (root / "ready").exists():
        return root
    state = root / "apt"
    for folder in ("lists/partial", "archives/partial", "none"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {MIRROR} {suite} {areas}\n")
    settings = {
        "Dir::Etc::sourcelist": state / "sources.list",
        "Dir::Etc::sourceparts": state / "none",
        "Dir::State::lists": state / "lists",
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Install-Recommends": "false",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "-y", "--download-only", *packages], check=True)
    for package in sorted((state / "archives").glob("*.deb")):
        subprocess.run(["dpkg", "-x", package, root], check=True)
    shutil.rmtree(state)
    for folder in ("lib", "lib64"):
        if not (root / folder).exists():
            (root / folder).symlink_to(f"usr/{folder}")
    (root / "ready").touch()
    return root


def with_own_libraries(root, program):
    """The command that runs an x86-64 program of a tree with that tree's C library."""
    folders = [root / "lib/x86_64-linux-gnu", root / "usr/lib/x86_64-linux-gnu"]
    path = os.pathsep.join(map(str, [*folders, folders[1] / "intel-opencl"]))
    return [folders[0] / "ld-linux-x86-64.so.2", "--library-path", path, program]


def emulated(tools, root):
    """The start of a command that runs an aarch64 program of a tree."""
    qemu = debian_tree(tools, "qemu", "trixie", "amd64", "qemu-user")
    return [qemu / "usr/bin/qemu-aarch64", "-L", root]


def default_folder():
    return Path(os.environ.get("GPUFSA_TOOLS") or Path(__file__).parents[2] / "build" / "tools").resolve()
