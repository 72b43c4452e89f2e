"""Telling every rank who waits and who has left, in a few messages for each rank however many ranks there are.

The ranks form a tree with the chief at its root. Each sends up the sum of its own standing and its children's, and
the chief's sum goes down again. A sum is sent only when it has changed, so a job that trains normally sends none.
"""

import functools
from typing import NamedTuple

from hvdtrain.runtime.watch.arrivals import Counts
from hvdtrain.runtime.watch.mailbox import Mailbox

CHILDREN = 16


class Tally(NamedTuple):
    """The standing of some ranks.

    Attributes:
        furthest: The highest counts of collectives among those that have been waiting for a while, if there are any.
        at_work: How many of those wait for something other than the end of the script.
        over: How many ranks have ended their script.
        gone: How many ended it a while ago, and wait for nothing but the end.
    """

    furthest: Counts | None = None
    at_work: int = 0
    over: int = 0
    gone: int = 0

    def plus(self, other: "Tally") -> "Tally":
        one, two = self.furthest or {}, other.furthest or {}
        furthest = {channel: max(one.get(channel, 0), two.get(channel, 0)) for channel in one | two}
        return Tally(furthest or None, self.at_work + other.at_work, self.over + other.over, self.gone + other.gone)


class Census:
    """
    Attributes:
        total: The tally of the whole job. It lags by a few calls of `update` for each level of the tree.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        first_child = CHILDREN * mailbox.rank + 1
        self._below = dict.fromkeys(range(first_child, min(first_child + CHILDREN, mailbox.size)), Tally())
        self.total = self._sent = Tally()
        mailbox.serve("tally", self._below.__setitem__)
        mailbox.serve("total", lambda _, total: self._pass_down(total))

    def update(self, own: Tally) -> None:
        """Call regularly with this rank's own standing."""
        tally = functools.reduce(Tally.plus, list(self._below.values()), own)
        if tally == self._sent:
            return
        self._sent = tally
        if rank := self._mailbox.rank:
            self._mailbox.tell([(rank - 1) // CHILDREN], "tally", tally)
        else:
            self._pass_down(tally)

    def _pass_down(self, total: Tally) -> None:
        self.total = total
        self._mailbox.tell(self._below, "total", total)
