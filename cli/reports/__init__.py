"""The page of `outlast report`."""

from .page import page_of
from .report_data import report_data_of

__all__ = ["page_of", "report_data_of"]
