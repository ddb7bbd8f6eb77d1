import numpy as np


def touch_free_memory():
    """A virtual machine hands idle memory back to its host, and using it again costs more than a transfer."""
    np.ones(2 * 2**30, np.uint8)
