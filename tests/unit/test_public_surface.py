"""A later release may add to the public surface, and may not take from it or change it.

If this fails, restore what it names. Never delete a line of `released/surface.txt`.
"""

import pytest

from rig import surface


@pytest.mark.parametrize("section", surface.DECLARED)
def test_nothing_released_is_lost(section):
    surface.assert_nothing_lost(section)


def test_every_released_fact_belongs_to_a_section_that_is_checked():
    sections = {section.__name__ for section in (*surface.DECLARED, *surface.OBSERVED)}
    assert {fact.split()[0] for fact in surface.RELEASED.read_text().splitlines()} == sections
