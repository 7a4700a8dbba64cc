"""Types of options. The parser reads them its own way; the values are plain ints and dicts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Count = int
    JSON = dict[str, Any]
else:

    class Count(int):
        """A whole number, which may be written as `1e6`."""

    class JSON(dict):
        """A mapping that is passed on as it is: text in it stays text."""
