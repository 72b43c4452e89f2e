"""Python imports this as it starts, and then runs the script as it always does."""

import importlib.util
import os
import sys
import traceback


def _start() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    # This module has hidden any other of its name.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
    # The command may also start Pythons that have nothing to do with training.
    if sys.version_info >= (3, 11) and importlib.util.find_spec("hvdtrain"):
        from hvdtrain.tools.run import rank

        rank.prepare()
    elif os.environ.get("HVDTRAIN_SCRIPT") == "command":
        sys.stderr.write(f"hvdtrain: warning: {sys.executable} lacks hvdtrain, so each rank runs by itself\n")


if __name__ == "sitecustomize":
    try:
        _start()
    except Exception:
        # Python would print a line and go on, and each rank would then train a model of its own.
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
