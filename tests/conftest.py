import os
import signal

from hypothesis import HealthCheck, settings

# A shell starts a background job with Ctrl-C ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# On GitHub, commands would annotate what they print.
os.environ.pop("GITHUB_ACTIONS", None)

# Every run tries the same examples, and no verdict depends on the machine's speed.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
