"""Runs first in the Python jobs that tests start.

At the usual threshold, the garbage collector takes a quarter of the time of importing torch and transformers.
"""

import gc

gc.set_threshold(200_000)
