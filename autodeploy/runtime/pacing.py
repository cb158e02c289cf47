"""How long a stream lets its tokens pile up.

Readers share the GIL with the engine, and waking one costs far more than a token. So the more
sequences run, the less often each reader wakes.
"""

import random

PAUSE_PER_SEQUENCE = 0.0004  # seconds
SHORTEST_PAUSE, LONGEST_PAUSE = 0.004, 0.05

_JITTER = random.Random()


def stream_pause(running: int) -> float:
    """It varies, or streams that began together would wake together and starve the engine."""
    pause = min(running * PAUSE_PER_SEQUENCE, LONGEST_PAUSE)
    return pause * _JITTER.uniform(0.5, 1) if pause >= SHORTEST_PAUSE else 0.0
