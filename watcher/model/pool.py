"""`Pool`: a number of workers that share all objects."""

from typing import Self


class Pool(int):
    """For `workers = Pool(8)`: up to 8 instances, of which any free one takes any object that no other holds.

    Each object's events stay in order. Instances start as they are needed, and each has its own state.
    """

    _given: object

    def __new__(cls, size: int) -> Self:
        # A wrong size is refused at the start, with the other options.
        pool = super().__new__(cls, size if isinstance(size, int) and not isinstance(size, bool) else 0)
        pool._given = size
        return pool

    def __repr__(self) -> str:
        return f"Pool({self._given!r})"

    __str__ = int.__repr__
