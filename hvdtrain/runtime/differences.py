"""What becomes of a known difference from the one-process result: an error, or one warning without `strict`."""

import contextlib
from collections.abc import Iterator

from hvdtrain.errors import InputError
from hvdtrain.runtime import environment, notices
from hvdtrain.runtime.scoped import assigned

# The arguments of `report`.
Report = tuple[str, object]


class _Policy:
    """The choices that were given to `init`. Where one is None, the environment decides."""

    def __init__(self) -> None:
        self._strict: bool | None = None
        self._self_check: bool | None = None
        self._sync_batch_norm: bool | None = None
        self._is_suspended = False
        self._reported: list[Report] | None = None

    def choose(self, *, strict: bool | None, self_check: bool | None, sync_batch_norm: bool | None = None) -> None:
        """Change the choices that are given, and keep the others."""
        self._strict = self._strict if strict is None else strict
        self._self_check = self._self_check if self_check is None else self_check
        self._sync_batch_norm = self._sync_batch_norm if sync_batch_norm is None else sync_batch_norm

    def suspend_self_check(self) -> None:
        """Turn it off for good, whatever the script chooses."""
        self._is_suspended = True

    def wants_self_check(self) -> bool:
        if self._is_suspended:
            return False
        return environment.wants_self_check() if self._self_check is None else self._self_check

    def wants_synchronised_batch_norm(self) -> bool:
        return environment.wants_synchronised_batch_norm() if self._sync_batch_norm is None else self._sync_batch_norm

    def report(self, message: str, about: object = None, kind: str | None = None) -> None:
        """Say why the result is not that of one process, as `notices.warn_once` would. Not collective."""
        if self._reported is not None:
            self._reported.append((message, about))
        if notices.is_muted():
            return
        if environment.is_strict() if self._strict is None else self._strict:
            raise InputError(message)
        notices.warn_once(message, about, kind)

    @contextlib.contextmanager
    def collected(self, reports: list[Report]) -> Iterator[None]:
        """Add to `reports` what is reported in the block, even if the user has heard it before."""
        with assigned(self, _reported=reports):
            yield

    def forget(self) -> None:
        """Go back to the choices of a new process."""
        self._strict = self._self_check = self._sync_batch_norm = None


_policy = _Policy()
choose = _policy.choose
suspend_self_check = _policy.suspend_self_check
wants_self_check = _policy.wants_self_check
wants_synchronised_batch_norm = _policy.wants_synchronised_batch_norm
report = _policy.report
collected = _policy.collected
forget = _policy.forget
