"""Wait for what another thread or process does."""

import time

import psutil


def wait_for(look, seconds=120):
    """The first true value that `look` gives."""
    end = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return seen


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
