import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpufsa.core.files import replacing, write_atomically

KILLED_WRITER = """
import os, sys
from gpufsa.core.files import replacing
with replacing(sys.argv[1]) as file:
    file.write(b"half")
    file.flush()
    os._exit(9)
"""


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result"
    write_atomically(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_killed_writer_leaves_the_old_file_and_blocks_no_one(tmp_path):
    path = tmp_path / "result"
    write_atomically(path, "old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == 9
    assert path.read_text() == "old"
    write_atomically(path, "new")
    assert path.read_text() == "new"


def test_readers_never_see_a_mixture_of_two_writers(tmp_path):
    path, versions = tmp_path / "result", [bytes([i]) * 100_000 for i in range(4)]

    def write_and_read(data):
        write_atomically(path, data)
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, versions * 5)) <= set(versions)


def test_links_and_permissions_survive(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_atomically(link, "new")
    assert link.is_symlink() and real.read_text() == "new" and real.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        write_atomically(pipe, b"through")
    assert received.result() == b"through" and pipe.is_fifo()
