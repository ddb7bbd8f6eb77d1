"""The part of the public surface that shows only in use: HTTP routes, and what `--json` prints."""

import pytest

from rig import surface


@pytest.mark.usefixtures("make")
@pytest.mark.parametrize("section", surface.OBSERVED)
def test_nothing_released_is_lost(section):
    surface.assert_nothing_lost(section)
