import time


def eventually(check, what, seconds=30):
    """Poll `check` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    pause_seconds = 0.005
    while time.monotonic() < deadline:
        if result := check():
            return result
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 2, 0.1)
    raise AssertionError(f"waited {seconds} s in vain until {what}")
