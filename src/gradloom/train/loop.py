"""The training loop: epochs of steps, with validation, callbacks and checkpoints between them."""

from contextlib import ExitStack
from typing import Any, NamedTuple

from gradloom.data.examples import Examples
from gradloom.tensors.ops.randomness import random_state, set_random_state
from gradloom.train.arguments import in_mode, require_optimizer
from gradloom.train.checkpoints.fingerprint import changing_settings, fixed_settings
from gradloom.train.checkpoints.interruption import Interruption, leave
from gradloom.train.checkpoints.keeper import Checkpoint, Keeper
from gradloom.train.display.progress import Progress
from gradloom.train.distributed.processes import Processes
from gradloom.train.distributed.replicas import Replicas
from gradloom.train.epochs import Evaluation, Training
from gradloom.train.feeds import Batching
from gradloom.train.finite import DivergenceError, require_finite_losses, require_finite_weights
from gradloom.train.float16_range import naming_overflow
from gradloom.train.run import Callback, Run
from gradloom.train.steps import Objective


class Options(NamedTuple):
    objective: Objective
    batching: Batching
    callbacks: list[Callback]
    checkpoint: Checkpoint | None
    counts_steps: bool  # whether the run lasts for its total of steps, or for that of epochs
    is_shown: bool


class Loop:
    """Python runs here a few times a second, after each read of the device, and never by step."""

    def __init__(self, run: Run, options: Options, processes: Processes) -> None:
        self._run, self._objective, self._processes = run, options.objective, processes
        is_first = processes.rank == 0
        self._callbacks = [x for x in options.callbacks if is_first or not x.first_process_only]
        # The length of a user's own iterable is a user's word, and good only for the bar.
        self._counts_steps = options.counts_steps or isinstance(run.data, Examples)
        self._training = Training(options.objective, run.data, options.batching, processes)
        self._validation: Evaluation | None = None
        self._interruption = Interruption()
        self._replicas: Replicas | None = None
        self._keeper: Keeper | None = None

        is_compared = processes.count > 1 or options.checkpoint is not None
        settings = fixed_settings(run, options.batching.shuffle) if is_compared else {}
        if processes.count > 1:
            self._replicas = Replicas(
                run, processes, settings | changing_settings(run, run.optimizer, [])
            )
        if options.checkpoint is not None:
            self._keeper = Keeper(
                options.checkpoint, run, self._training, self._callbacks, processes, settings
            )
            self._keeper.resume_progress()
        self._progress = Progress(
            run.total_epochs,
            run.total_steps,
            is_shown=options.is_shown and is_first,
            first_epoch=run.epoch + 1,
            first_step=run.step,
        )

    def train(self) -> None:
        run = self._run
        # These run last to first, and one that fails does not keep the next from its turn.
        with ExitStack() as endings:
            started: list[Callback] = []
            if self._keeper is not None:
                endings.callback(self._keeper.close)
            endings.callback(_end_all, started, run)
            endings.callback(self._progress.clear)
            try:
                for callback in self._callbacks:
                    callback.on_start(run)
                    started.append(callback)
                if self._keeper is None:
                    self._run_epochs()
                else:
                    self._run_epochs_and_keep(self._keeper)
            except BaseException as error:
                run.error = error
                self._processes.fail(error)
                raise

    def _run_epochs_and_keep(self, keeper: Keeper) -> None:
        keeper.resume_state()
        if self._run.step:
            self._progress.say(f"Resuming from {keeper.name} after step {self._run.step}.")
        elif keeper.name.exists():
            self._progress.say(f"Starting afresh, which will replace the checkpoint {keeper.name}.")
        with self._interruption:
            try:
                self._run_epochs()
            except DivergenceError as error:
                keeper.finish()
                if keeper.saved_step is None:
                    raise
                note = f"The checkpoint {keeper.name}, from step {keeper.saved_step}, is intact."
                raise DivergenceError(f"{error} {note}") from None
            keeper.finish()

    def _run_epochs(self) -> None:
        run = self._run
        if self._replicas is not None:
            self._replicas.start()
        self._heed_callbacks()
        while self._training.position or not self._is_over(run.epoch):
            if run.stop_reason is None:
                self._take_steps()
            is_last = self._is_over(run.epoch + 1)
            results = self._training.results()
            if self._replicas is not None:
                self._replicas.align_weights()
            if is_last and self._keeper is not None:
                # Before the epoch is closed, so that a longer run can go on inside it.
                self._keeper.save()
            elif is_last:
                require_finite_weights(run)
            if is_last:
                self._finish_accumulation()
            self._end_epoch(results | self._validate(), is_last=is_last)
        self._finish_accumulation()  # of a run that a callback has stopped at an epoch's end
        if run.stop_reason is not None:
            self._progress.say(run.stop_reason)

    def _finish_accumulation(self) -> None:
        """The last checkpoint comes before this, so that a longer run can complete the update."""
        if self._training.finish_accumulation():
            if self._replicas is not None:
                self._replicas.align_weights()
            require_finite_weights(self._run)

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

    def _take_steps(self) -> None:
        run = self._run
        overflows = naming_overflow(run.model, run.data, run.batch_size)
        with in_mode(run.model, training=True), overflows:
            for steps in self._training.reads(self._steps_left):
                require_finite_losses(run, steps)
                run.step += len(steps)
                run.history._add_steps(steps.losses, steps.learning_rates)
                self._progress.advance(len(steps), float(steps.losses.mean()), steps.seconds)
                for callback in self._callbacks:
                    callback.on_steps(run, steps)
                self._heed_callbacks()
                if self._replicas is not None:
                    self._replicas.align_if_due()
                if self._keeper is not None:
                    self._leave_if_interrupted(self._keeper)
                    self._keeper.save_if_due()
                if run.stop_reason is not None:
                    break

    def _validate(self) -> dict[str, float]:
        run, keeper = self._run, self._keeper
        if run.validation is None:
            return {}
        if self._validation is None:  # made late, to see the memory that training has left free
            self._validation = Evaluation(
                self._objective, run.validation, run.batch_size, self._processes
            )
        if keeper is None:
            results = self._validation.measure()
        else:
            # A resumed run validates from the start, and so must draw from there.
            before = random_state()
            results = self._validation.measure(lambda: self._leave_if_interrupted(keeper, before))
        return {f"val_{name}": value for name, value in results.items()}

    def _end_epoch(self, results: dict[str, float], *, is_last: bool) -> None:
        run = self._run
        self._training.end_epoch()
        run.epoch += 1
        run.history._add_epoch(results)
        for callback in self._callbacks:
            callback.on_epoch_end(run, dict(results))
        self._heed_callbacks()
        self._progress.end_epoch(results, is_last=self._is_over(run.epoch))
        if run.stop_reason is not None and not is_last and self._keeper is not None:
            self._keeper.save(run.stop_reason)

    def _heed_callbacks(self) -> None:
        """Take up the optimizer that they have set. A stop in any process stops all."""
        run = self._run
        require_optimizer(run.optimizer)
        self._training.use(run.optimizer)
        run.stop_reason = next(filter(None, self._processes.gather(run.stop_reason)), None)

    def _leave_if_interrupted(self, keeper: Keeper, random: Any = None) -> None:
        if number := max(self._processes.gather(self._interruption.number)):
            if random is not None:
                set_random_state(random)
            keeper.save()
            self._processes.on_first(keeper.wait)  # mpiexec kills the rest once one has ended
            self._progress.say(
                f"Interrupted after step {self._run.step}, and saved to {keeper.name}."
            )
            leave(number)


def _end_all(callbacks: list[Callback], run: Run) -> None:
    with ExitStack() as endings:
        for callback in reversed(callbacks):
            endings.callback(callback.on_end, run)
