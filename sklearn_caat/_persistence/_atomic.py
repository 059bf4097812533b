"""A file or directory is written completely or not at all."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces ``path`` if all goes well."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: its directory does not exist. Create it first."
        )
    # The name keeps the target's suffix, by which writers select a format.
    temporary = target.with_name(f".{uuid.uuid4().hex}.{target.name}")
    with _defer_termination():
        try:
            yield temporary
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
            temporary.unlink(missing_ok=True)


@contextmanager
def _defer_termination() -> Iterator[None]:
    """Unwind the block on SIGTERM or SIGHUP, which would leave patients' data behind, then exit."""
    received_signals = []

    def unwind_stack(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    signals = [n for n in signals if is_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for signal_number in signals:
        signal.signal(signal_number, unwind_stack)
    try:
        yield
    finally:
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
        for signal_number in received_signals:
            signal.raise_signal(signal_number)
