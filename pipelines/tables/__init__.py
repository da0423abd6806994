"""Text tables, read as people and spreadsheets save them, and written so that a spreadsheet shows them as text.

The reader is `reading.read_table`. It is not imported here, since it loads Arrow, which most image sets do not need.
"""

from .files import FORMULA_STARTS, read_text, write_table

__all__ = ["FORMULA_STARTS", "read_text", "write_table"]
