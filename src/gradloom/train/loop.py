"""The training loop: epochs of steps, with validation and callbacks between them."""

from collections.abc import Callable
from contextlib import ExitStack

from gradloom.data.examples import Examples
from gradloom.train.arguments import in_mode, require_optimizer
from gradloom.train.epochs import Evaluation, Training
from gradloom.train.feeds import Batching
from gradloom.train.finite import require_finite_losses, require_finite_weights
from gradloom.train.processes import Processes
from gradloom.train.progress import Progress
from gradloom.train.run import Callback, Run
from gradloom.train.steps import Objective


class Loop:
    def __init__(
        self,
        run: Run,
        objective: Objective,
        batching: Batching,
        callbacks: list[Callback],
        processes: Processes,
        *,
        counts_steps: bool,
        is_shown: bool,
    ) -> None:
        """The run lasts for its total of steps if `counts_steps`, else for that of epochs."""
        self._run, self._objective, self._processes = run, objective, processes
        self._callbacks = callbacks
        # The length of a user's own iterable is a user's word, and good only for the bar.
        self._counts_steps = counts_steps or isinstance(run.data, Examples)
        self._training = Training(objective, run.data, batching, processes)
        self._validation: Evaluation | None = None
        self._progress = Progress(run.total_epochs, run.total_steps, is_shown=is_shown)

    def train(self) -> None:
        run = self._run
        started: list[Callback] = []
        try:
            for callback in self._callbacks:
                callback.on_start(run)
                started.append(callback)
            while self._training.position or not self._is_over(run.epoch):
                self._take_steps()
                self._end_epoch()
        except BaseException as error:
            run.error = error
            raise
        finally:
            self._progress.clear()
            with ExitStack() as endings:  # one that fails does not keep the next from its turn
                for callback in reversed(started):
                    endings.callback(callback.on_end, run)

    @property
    def _steps_left(self) -> int | None:
        total = self._run.total_steps
        return max(total - self._run.step, 0) if self._counts_steps and total else None

    def _is_over(self, epochs_done: int) -> bool:
        if self._run.stop_reason is not None:
            return True
        if self._counts_steps:
            return not self._steps_left
        return epochs_done >= (self._run.total_epochs or 0)

    def _call_back(self, call: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            call(callback)
        require_optimizer(self._run.optimizer)
        self._training.use(self._run.optimizer)

    def _take_steps(self) -> None:
        run = self._run
        self._training.use(run.optimizer)
        with in_mode(run.model, training=True):
            for steps in self._training.reads(self._steps_left):
                require_finite_losses(run, steps)
                run.step += len(steps)
                run.history._add_steps(steps.losses, steps.learning_rates)
                self._progress.advance(len(steps), float(steps.losses.mean()), steps.seconds)
                self._call_back(lambda callback: callback.on_steps(run, steps))  # noqa: B023
                if run.stop_reason is not None:
                    break

    def _end_epoch(self) -> None:
        run = self._run
        results = self._training.end()
        if self._is_over(run.epoch + 1):
            require_finite_weights(run)
        if run.validation is not None:
            # Made late, to see the memory that training has left free.
            self._validation = self._validation or Evaluation(
                self._objective, run.validation, run.batch_size, self._processes
            )
            results |= {f"val_{name}": x for name, x in self._validation.results().items()}
        run.epoch += 1
        run.history._add_epoch(results)
        self._call_back(lambda callback: callback.on_epoch_end(run, dict(results)))
        self._progress.end_epoch(results, is_last=self._is_over(run.epoch))
        if run.stop_reason is not None:
            self._progress.say(run.stop_reason)
