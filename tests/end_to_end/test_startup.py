"""The import of UPIX leaves the garbage collector as it was."""

import contextlib
import gc
import subprocess
import sys

import pytest

from upix.startup import pause_garbage_collector


@pytest.mark.parametrize("has_error", [False, True])
@pytest.mark.parametrize("was_enabled", [False, True])
def test_the_collector_is_paused_and_then_restored(was_enabled, has_error):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with contextlib.suppress(ImportError), pause_garbage_collector():
            assert not gc.isenabled()
            if has_error:
                raise ImportError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_file_that_a_script_leaves_open_is_flushed_at_exit(tmp_path):
    script = "import upix\ndef model(): ...\nfile = open('output', 'w')\nfile.write('data')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "output").read_text() == "data"
