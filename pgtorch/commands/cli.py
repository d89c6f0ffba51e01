"""What every command shares: flags, clear errors, and a terminal that shows users' text as text."""

import _thread
import atexit
import codecs
import functools
import gc
import os
import re
import shlex
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, TypeVar

import tyro

from pgtorch.errors import InputError, RunError, printable

Options = TypeVar("Options")
_PLAIN = dict(zip("↑→↓←○−ᵗ", "^>v<o-t", strict=True)) | {"γ": "gamma", "λ": "lambda", "β": "beta", "∞": "inf"}


def quoted(path: object) -> str:
    """A path as one word of a command, for this system's shell. Windows's know double quotes only."""
    word = str(path)
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"'


def _print(text: object, stream: TextIO) -> None:
    try:
        print(printable(text), file=stream, flush=True)
    except BrokenPipeError:  # a reader such as `head` has seen enough, which is no reason to lose a run
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: object = "") -> None:
    _print(text, sys.stdout)


def tell(text: object) -> None:
    _print(text, sys.stderr)


def parse(options: type[Options], name: str, arguments: Sequence[str] | None) -> Options:
    parsed: Options = tyro.cli(options, prog=f"python -m pgtorch.{name}", args=arguments)
    for flag, count in given_flags(arguments).items():
        if count > 1 and isinstance(getattr(parsed, flag, None), dict | list | tuple):
            raise InputError(f"--{flag.replace('_', '-')} is given {count} times. Put all its values after one.")
    return parsed


def given_flags(arguments: Sequence[str] | None) -> Counter[str]:
    """How often each option was spelt out, as opposed to left at its default."""
    words = sys.argv[1:] if arguments is None else arguments
    return Counter(word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))


@functools.cache
def prepare_process() -> None:
    """Settings for a process that is a command's own, to be made before PyTorch loads."""
    # Idle threads should sleep, not spin on cores that others need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Collecting among PyTorch's modules, as they load and again at exit, takes a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def loading() -> Iterator[None]:
    """For a command's heavy imports. What they make lasts as long as the process, so no collection need look at it."""
    if "torch" in sys.modules:  # the process is not the command's own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _in_plain_letters(error: Any) -> tuple[str, int]:
    """For a terminal that lacks a symbol."""
    symbol = error.object[error.start]
    return _PLAIN.get(symbol) or symbol.encode("ascii", "backslashreplace").decode(), error.start + 1


codecs.register_error("pgtorch", _in_plain_letters)


@contextmanager
def _interrupts_kept() -> Iterator[None]:
    """Python drops a Ctrl-C that arrives while C has called back, as LLVM does to load a kernel. So send it again."""
    before = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            before(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = before


def command(body: Callable[[Sequence[str] | None], int | None]) -> Callable[..., int]:
    """Make `main(arguments)`: it returns 2 for bad input and 1 for a run that fails, with a message."""

    @functools.wraps(body)
    def main(arguments: Sequence[str] | None = None) -> int:
        prepare_process()
        if os.getcwd() not in sys.path:  # module:name may be a file here, as under `python -m`
            sys.path.append(os.getcwd())
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="pgtorch")
        try:
            with warnings.catch_warnings(), _interrupts_kept():
                warn_once = functools.cache(lambda text: tell(f"warning: {text}"))
                warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
                return body(arguments) or 0
        except (InputError, RunError, OSError, MemoryError) as error:
            tell(f"error: {error}")
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            return 130

    return main


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Say so, once, if a kernel is not in the cache."""
    from numba.core import event

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            _announce()

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


@functools.cache
def _announce() -> None:
    tell("Compiling kernels. This takes up to a minute, and later runs find them cached.")


@contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Callable[[int, Callable[[], str]], None]]:
    """Yields show(done, describe). In a terminal it moves a bar; in a pipe it prints a line for each tenth."""
    if not sys.stdout.isatty():
        tenths = set()

        def line(done: int, describe: Callable[[], str]) -> None:
            if (tenth := 10 * done // max(total, 1)) and tenth not in tenths:
                tenths.add(tenth)
                say(f"{done:>{len(str(total))}}/{total} {unit}  {describe()}".rstrip())

        yield line
        return
    from rich import progress

    counts = progress.MofNCompleteColumn(), progress.TextColumn(unit), progress.TimeRemainingColumn()
    with progress.Progress(
        progress.BarColumn(24), *counts, progress.TextColumn("{task.description}", markup=False)
    ) as bar:
        task = bar.add_task("", total=total)
        shown = 0.0

        def move(done: int, describe: Callable[[], str]) -> None:
            nonlocal shown
            if time.monotonic() - shown > 0.1 or done == total:
                bar.update(task, completed=done, description=describe())
                shown = time.monotonic()

        yield move


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain columns, which no terminal's width cuts short."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
