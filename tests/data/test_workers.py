"""The processes that tokenize the rows."""

import subprocess
import sys

KILLED_RUN = """
import itertools, os, signal, types
from rlhf.data.store import encoded_chunks

rows = types.SimpleNamespace(read=itertools.count)
chunks = encoded_chunks(rows, len, workers=2)
next(chunks)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_end_with_a_killed_run():
    # The workers share its output pipe, so this call returns only when they have ended too.
    done = subprocess.run([sys.executable, "-c", KILLED_RUN], capture_output=True, timeout=300)
    assert done.returncode == -9, done.stderr
