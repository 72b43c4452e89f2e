"""Sending a run's records to an experiment tracker. Only the chief does."""

import inspect
from collections.abc import Callable

from hvdtrain.errors import InputError
from hvdtrain.files import urls
from hvdtrain.runtime import notices
from hvdtrain.storage.records import Json

# Called as `tracker(values, step=step)`, which fits `mlflow.log_metrics` and `wandb.log`.
Tracker = Callable[..., object]


def require_usable(tracker: Tracker | None) -> None:
    if tracker is None:
        return
    try:
        # On a rank with no run, `wandb.log` is a wrapper that claims the signature of an unbound method.
        inspect.signature(tracker, follow_wrapped=False).bind({}, step=1)
    except TypeError:
        raise InputError(
            f"tracker is {tracker!r}, which cannot be called as tracker(values, step=step); "
            "give a function such as mlflow.log_metrics or wandb.log"
        ) from None
    except ValueError:
        # A function that is written in C may have no signature.
        pass


def send(tracker: Tracker, entries: list[Json]) -> None:
    """Call on the thread that trains, since MLflow's active run belongs to one thread."""
    for entry in entries:
        numbers = {key: value for key, value in entry.items() if key != "step" and isinstance(value, int | float)}
        if numbers.keys() <= {"epoch"}:
            continue
        try:
            tracker({key: int(v) if isinstance(v, bool) else v for key, v in numbers.items()}, step=entry["step"])
        except Exception as error:
            notices.warn_once(
                f"the tracker failed at step {entry['step']} ({type(error).__name__}: {urls.redacted(str(error))}); "
                "training goes on, and the tracker lacks the steps for which it fails",
                kind=f"a tracker's {type(error).__name__}",
            )
