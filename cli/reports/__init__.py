"""The page of `outlast report`."""

from .page import page_of
from .report_data import story_of

__all__ = ["page_of", "story_of"]
