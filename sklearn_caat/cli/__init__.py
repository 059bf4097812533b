"""The ``sklearn-caat`` command.

Each subcommand is the function ``run_command`` of the module with its name, such as `_fit`. That
module is imported only when it runs, so ``--help`` loads neither pandas nor torch.
"""

import warnings
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module

from sklearn_caat.cli._arguments import make_parser
from sklearn_caat.cli._messages import print_diagnostic

__all__ = ["main"]
_EXIT_INTERRUPTED = 130  # 128 + SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status.

    Examples
    --------
    >>> main(["--version"])
    sklearn-caat ...
    0
    """
    try:
        args = make_parser().parse_args(argv)
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    with warnings.catch_warnings():
        print_warning_once = cache(partial(print_diagnostic, "warning"))
        warnings.showwarning = lambda message, *_, **__: print_warning_once(str(message))
        try:
            import_module(f"{__name__}._{args.command}").run_command(args)
        except KeyboardInterrupt:
            print_diagnostic("error", "Interrupted.")
            return _EXIT_INTERRUPTED
        except (ValueError, OSError, ImportError, MemoryError) as error:
            print_diagnostic("error", str(error) or type(error).__name__)
            return 1
    return 0
