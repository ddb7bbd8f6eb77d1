import mmap
import resource

import numpy as np

from outlast.storage.checkpoint.pages import populate


def test_a_populated_array_keeps_its_values_and_is_written_without_page_faults():
    array = np.frombuffer(mmap.mmap(-1, 8 * 2**20, mmap.MAP_PRIVATE), np.uint8)[100:]
    array[0] = 7
    populate(array)
    assert array[0] == 7
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    array.fill(1)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 100  # Of 2,048 pages.
