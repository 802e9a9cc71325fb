import os

import pytest

from hotseat_shared.linux.memory_file import memory_file


def test_a_memory_file_holds_bytes_has_no_name_and_is_not_inherited():
    with os.fdopen(memory_file("label"), "r+b", buffering=0) as file:
        file.write(b"bytes")
        assert os.pread(file.fileno(), 9, 0) == b"bytes"
        assert (os.fstat(file.fileno()).st_nlink, os.get_inheritable(file.fileno())) == (0, False)


def test_a_label_that_the_kernel_refuses_raises_an_os_error():
    with pytest.raises(OSError, match="Invalid argument"):
        memory_file("x" * 300)
