"""`gl.Watch`: decides when a run is posted and examined, so that watching costs it little."""

import contextlib
import os
import sys
import threading
import time
import weakref
import webbrowser
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gradloom import outputs
from gradloom.errors import GradloomError, UsageError
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.randomness import preserved
from gradloom.train.arguments import in_mode
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.run import Callback, Run, Steps
from gradloom.watch import recent
from gradloom.watch.board import Board
from gradloom.watch.document import document
from gradloom.watch.examples import ExampleSource
from gradloom.watch.findings import Findings
from gradloom.watch.landscape import landscape_of
from gradloom.watch.layers import layers_of
from gradloom.watch.record import Record
from gradloom.watch.report_file import REPORT, write_report
from gradloom.watch.samples import Samples, is_language_model
from gradloom.watch.server import Server

_SECONDS_BETWEEN_POSTS = 0.5
_SECONDS_BETWEEN_UNREAD_POSTS = 5.0  # for a tab that opens during a long validation

# A look runs the model on examples. Looks get this share of the run's time, so a costly one is
# followed by a long pause.
_SHARE_FOR_LOOKS = 0.015
_SECONDS_BETWEEN_LOOKS = 3.0  # at least; and from the first step to the first look
_SECONDS_A_LOOK = 0.02
_SHORTEST_RUN_WITH_LOOKS = 10.0  # seconds. The first look compiles, which a short run would feel.
# The last look and the landscape get this long each, or this share of a long run.
_SECONDS_AT_THE_END, _SHARE_AT_THE_END = 1.0, 0.005

_SECONDS_FOR_BROWSER_TO_START = 10.0
_SECONDS_FOR_LAST_POST = 3.0


class Watch(Callback):
    """Shows a run on a live page at `url`, writes it to the file `report`, or both.

    The page is served to this machine alone, for as long as this object lives or until `close()`.
    Without `report`, the finished page is kept in the cache folder. `force` lets the report
    replace a file that is no unchanged earlier report.

    By default the page opens in a browser if the program runs in a terminal on a desktop.
    """

    first_process_only = True

    def __init__(
        self,
        title: str | None = None,
        *,
        live: bool = True,
        report: str | os.PathLike[str] | None = None,
        port: int = 0,
        open_browser: bool | None = None,
        force: bool = False,
    ) -> None:
        if not live and report is None:
            raise UsageError("Watch(live=False) would show nothing. Add report='FILE.html'.")
        if type(port) is not int or not 0 <= port <= 65535:
            raise UsageError(f"port is a number up to 65535, or 0 for any, but got {port!r}.")
        self.url: str | None = None
        self._title = title
        self._report = None if report is None else _report_path(report)
        self._force = force
        self._claim_report().close()  # a refusal comes now, and not after hours of training
        self._board = Board()
        self._board.post(run={"state": "starting"})
        self._opens_browser = live and (_is_on_desktop() if open_browser is None else open_browser)
        self._awaits_browser = False
        self._stop_serving: Callable[[], object] = lambda: None
        if live and is_first_process():
            server = Server(self._board, port)
            self.url = server.url
            self._stop_serving = finalizer = weakref.finalize(self, server.close)
            finalizer.atexit = False

    def close(self) -> None:
        """Stop serving. A tab that is open keeps what it shows."""
        self._stop_serving()

    def conclude(self, notes: Iterable[str], scores: Mapping[str, float] | None = None) -> None:
        """After `fit`, add lines about the finished model to the page and to the report.

        `scores`, such as {"val_r2": 0.8}, take the place of the run's own of the same names.
        """
        if not is_first_process():
            return
        if not hasattr(self, "_record"):
            raise UsageError("There is no run to conclude. Pass this Watch to fit first.")
        lines = [line for note in notes for line in note.splitlines()]
        self._board.post(conclusion={"notes": lines, "scores": dict(scores or {})})
        self._publish()

    def on_start(self, run: Run) -> None:
        self._record = Record(run, self._title)
        self._examples = ExampleSource.for_checking(run)
        self._examiner: Findings | Samples = (Samples if is_language_model(run) else Findings)(run)
        self._keeps_samples = self._report is not None and is_language_model(run)
        self._notes: dict[str, str] = {}  # by the section that they explain
        self._has_layers = False
        self._written: Path | None = None
        self._next_look: float | None = None
        self._board.post(layers=None, findings=None, landscape=None, conclusion=None, notes=[])
        self._post("training")
        self._claim = self._claim_report()
        if self.url is not None:
            _say(f"Watch it at {self.url}")
            if self._opens_browser:
                self._opens_browser, self._awaits_browser = False, True
                # Some browsers return only when they are closed.
                threading.Thread(target=webbrowser.open, args=[self.url], daemon=True).start()

    def on_steps(self, run: Run, steps: Steps) -> None:
        self._record.pace.advance(len(steps), steps.seconds)
        now, is_watched = time.perf_counter(), self._board.has_readers
        # A report shows the end alone, except that it shows how text improved.
        wants_looks = is_watched or self._keeps_samples
        pause = _SECONDS_BETWEEN_POSTS if wants_looks else _SECONDS_BETWEEN_UNREAD_POSTS
        if now - self._last_post < pause:
            return
        self._post("training")
        self._awaits_browser &= not is_watched
        self._next_look = self._next_look or now + _SECONDS_BETWEEN_LOOKS
        is_long = self._record.expected_seconds >= _SHORTEST_RUN_WITH_LOOKS
        if wants_looks and is_long and now >= self._next_look:
            self._look(run, _SECONDS_A_LOOK)
            cost = time.perf_counter() - now
            self._next_look = now + max(cost / _SHARE_FOR_LOOKS, _SECONDS_BETWEEN_LOOKS)

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        self._record.end_epoch()

    def on_end(self, run: Run) -> None:
        self._record.stop_clock()
        # Ctrl-C while the end is examined skips the rest of that. The training is done, and must
        # not be lost for a picture of it.
        with self._claim:
            with contextlib.suppress(KeyboardInterrupt):
                if run.error is None:
                    self._look_at_the_end(run)
            was_interrupted = isinstance(run.error, KeyboardInterrupt | SystemExit)
            self._post("interrupted" if was_interrupted else "failed" if run.error else "finished")
            self._publish()

    def _claim_report(self) -> contextlib.ExitStack:
        """Keeps other runs from the report's path until the result is closed."""
        claim = contextlib.ExitStack()
        if self._report is not None and is_first_process():
            claim.enter_context(
                outputs.claiming(self._report, REPORT, force=self._force, role="the report")
            )
        return claim

    def _post(self, state: str) -> None:
        self._board.post(**self._record.sections(state))
        self._last_post = time.perf_counter()

    def _look_at_the_end(self, run: Run) -> None:
        if self._awaits_browser:  # a short run is over before the browser has started
            self._board.wait_for_reader(_SECONDS_FOR_BROWSER_TO_START)
            self._awaits_browser = False
        self._post("measuring")
        seconds = max(_SECONDS_AT_THE_END, _SHARE_AT_THE_END * self._record.seconds)
        self._look(run, seconds, is_final=True)
        if isinstance(findings := self._examiner, Findings) and findings.has_columns:
            self._examine(run, "columns", lambda: findings.columns(self._examples))
        rows = self._record.rows_in(seconds)
        self._examine(run, "landscape", lambda: landscape_of(run, rows, seconds))

    def _look(self, run: Run, seconds: float, *, is_final: bool = False) -> None:
        examples = self._examples
        # The final figures must be those of `evaluate`, and cost one more validation at most.
        is_whole = is_final and run.validation is not None
        rows = None if is_whole else self._record.rows_in(seconds)
        if not self._has_layers:
            self._has_layers = True
            self._examine(run, "layers", lambda: layers_of(run.model, examples))
        # Early stopping may have put back the weights of another step.
        mark = {"is_final": is_final}
        self._examine(run, "findings", lambda: self._examiner.look(examples, rows) | mark)

    def _examine(self, run: Run, section: str, measure: Callable[[], Any]) -> None:
        """Post what `measure` gives. It leaves no mark on the run, not even by failing."""
        if section in self._notes:
            return
        try:
            with preserved(), in_mode(run.model, training=False), no_grad():
                self._board.post(**{section: measure()})
        except Exception as error:
            name = "predictions" if section == "findings" else section
            self._note(section, f"The {name} cannot be shown. {str(error) or repr(error)}")

    def _note(self, section: str, text: str) -> None:
        self._notes[section] = text
        self._board.post(notes=list(self._notes.values()))

    def _publish(self) -> None:
        """The server ends with the program, so a finished page always goes to a file too."""
        path = self._report or self._written or recent.new_path()
        try:
            if self._report is None:
                recent.make_room_for(path)
            page = document(self._record.title, self._board.as_json())
            write_report(path, page, force=self._force)
        except (GradloomError, OSError) as error:  # raising it would lose the trained model too
            _say(f"The finished page was not saved. {error}")
        else:
            if self._written is None and self._report is None:
                _say(f"The finished page stays at {path.as_uri()}")
            elif self._written is None:
                _say(f"Wrote the report to {path}.")
            self._written = path
        self._board.wait_until_sent(_SECONDS_FOR_LAST_POST)  # the program may be about to exit


def _report_path(report: str | os.PathLike[str]) -> Path:
    if Path(report).suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report is a web page, so its name ends in .html, but got {report}.")
    return Path(report).absolute()


def _is_on_desktop() -> bool:
    screens = {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    has_screen = sys.platform in ("win32", "darwin") or bool(screens)
    is_attended = sys.stderr is not None and sys.stderr.isatty()
    return has_screen and is_attended and "SSH_CONNECTION" not in os.environ


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)
