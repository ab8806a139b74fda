"""The training loop: evaluate, save, then step until done, out of time or stopped."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError
from deepagents_rl.grading.graders.base import Grader
from deepagents_rl.model.hardware import peak_memory
from deepagents_rl.records import Script
from deepagents_rl.runs.events import CheckpointSaved, Finished, Started, StepDone
from deepagents_rl.textfiles import write_atomically
from deepagents_rl.train import checkpoints, health, summaries
from deepagents_rl.train.curriculum import Curriculum
from deepagents_rl.train.distributed.workers import Worker, WorkerGroup
from deepagents_rl.train.evaluation import Evaluator
from deepagents_rl.train.interrupts import Interrupts, Stopped
from deepagents_rl.train.plan import Stage, TrainingPlan
from deepagents_rl.train.reporter import RunReporter
from deepagents_rl.train.schedule import Schedule
from deepagents_rl.train.sft import demonstrations
from deepagents_rl.train.state import RunState, Streaks
from deepagents_rl.train.step import GrpoStep

log = logging.getLogger(__name__)


class Run:
    """`state` and the weights change only together, inside `_committing`, so a stop can always save both."""

    def __init__(
        self,
        config: Config,
        plan: TrainingPlan,
        workers: WorkerGroup,
        grader: Grader | None,
        reporter: RunReporter,
        state: RunState,
    ) -> None:
        self.config, self.plan, self.workers, self.reporter, self.state = config, plan, workers, reporter, state
        self.layout = reporter.layout
        self.stepper = GrpoStep(config, plan, workers, grader)
        self.evaluator = Evaluator(plan, workers, grader, reporter.folder.run_id)
        self.schedule = Schedule(config, plan.total_steps)
        self._interrupts = Interrupts()
        self._whole = True
        self._saved_step = state.step
        self._slow_grading = 0

    def train(self, warm_start: Sequence[tuple[Stage, list[Script]]]) -> None:
        """Raises `DarlError` if the run ends early for any reason but its time limit, having saved what it can."""
        model, total = self.workers.worker.local.resolved.id, self.plan.total_steps
        self.reporter.emit(Started(step=self.state.step, run_name=self.config.run.name, model=model, total_steps=total))
        with self._interrupts.installed(self.schedule.seconds_left()):
            try:
                complete = self._loop(warm_start)
            except Stopped as stop:
                message = self._close("stopped", f"The run was {stop}.")
                if not stop.planned:
                    raise DarlError(message) from None
                log.info("%s", message)
            except DarlError as error:
                raise DarlError(self._close("stopped", str(error))) from error
            except Exception as error:  # whatever went wrong, the hours so far are worth keeping
                with suppress(DarlError, OSError):
                    log.error("%s", self._close("failed", f"{type(error).__name__}: {error}."))
                raise
            else:
                if complete:
                    log.info("%s", self._close("complete", f"Done. The adapter is in {self.layout.adapter}."))
                else:
                    log.info("%s", self._close("stopped", "The time limit is near."))
        if self.reporter.unpushed:
            kept = ", ".join(str(self.layout.checkpoint(step)) for step in sorted(self.reporter.unpushed))
            raise DarlError(f"The Hub did not take {kept}. Nothing is lost: run again with --resume to push.")

    def _loop(self, warm_start: Sequence[tuple[Stage, list[Script]]]) -> bool:
        """Whether the run is complete."""
        if self.state.checkpointed is None:
            self._checkpoint()
        self.reporter.push_checkpoints(self.state)
        warm = bool(self.config.sft.examples)
        while self.state.step < self.plan.total_steps:
            just_warmed = warm and (self.state.step, self.state.checkpointed) == (1, 0)
            if just_warmed or self.schedule.checkpoint_due(self.state):
                self._checkpoint()
            elif self.schedule.state_due():
                self._save_state()
                self.reporter.push_state(self.state.step)
            if not self.schedule.has_time_for_step(self.state):
                if self.state.checkpointed != self.state.step:
                    self._checkpoint()
                return False
            if warm and self.state.step == 0:
                self._warm_start(warm_start)
            else:
                self._step()
        if not self.state.final:
            self._checkpoint(final=True)
        return True

    def _warm_start(self, scripts: Sequence[tuple[Stage, list[Script]]]) -> None:
        """It counts as step 1, so that it is evaluated, saved and resumed from like any other."""
        started = time.perf_counter()
        tokens = demonstrations(self.workers.worker.policy, scripts)
        self._whole = False  # a stop from here on goes back to checkpoint 0
        update = self.workers.do(Worker.run_sft, tokens)
        seconds = time.perf_counter() - started
        with self._committing():
            self.state = self.state.replace(step=1, stage_began=1, training_seconds=seconds)
            metrics = {"sft/demonstrations": float(len(tokens))}
            self.reporter.emit(
                StepDone(step=1, loss=update.loss, reward=None, metrics=metrics, seconds={"total": seconds})
            )
        self._save_state()

    def _step(self) -> None:
        done = self.stepper.step(self.state)
        stage, update, episodes = self.plan.stages[done.stage], done.update, done.episodes
        env = stage.env
        state = done.state.replace(
            step=done.state.step + 1,
            final=False,
            streaks=health.advance(done.state.streaks, done.groups, episodes, update.non_finite),
            skipped_steps=done.state.skipped_steps + update.non_finite,
            step_seconds=(*done.state.step_seconds, done.seconds["total"])[-10:],
            training_seconds=done.state.training_seconds + done.seconds["total"],
        )
        event = summaries.step_event(done, state, env, peak_memory(self.workers.worker.local.device))
        with self._committing():
            if update.loss is not None:
                self.workers.do(Worker.apply)
            env.learn(episodes)
            self.state = state.replace(env_states=state.env_states | {env.config.env.name: env.state()})
            self.reporter.emit(event, episodes)
            ends = self.plan.stages[state.stage].ends
            if ends and ends.steps and state.step - state.stage_began >= ends.steps:
                self._next_stage()
        log.info("%s", summaries.step_line(event, done, self.plan.total_steps, self.schedule.seconds_to_finish(state)))
        for warning in health.warnings(state.streaks, episodes, update.non_finite, stage.name):
            self.reporter.notice(state.step, warning)
        self._slow_grading += health.grading_is_slow(done.seconds, self.stepper.overlap)
        if self._slow_grading == health.SLOW_STEPS:
            self._slow_grading += 1
            self.reporter.notice(state.step, health.SLOW_GRADING)
        health.check(state.streaks, episodes)

    def _next_stage(self) -> None:
        stage = self.state.stage + 1
        self.state = self.state.replace(stage=stage, stage_began=self.state.step, curriculum=Curriculum())
        log.info("Stage %d of %d: %s", stage + 1, len(self.plan.stages), self.plan.stages[stage].env.name)

    def _checkpoint(self, *, final: bool = False) -> None:
        """Always in this order: evaluate, flush traces, save, push."""
        step, hub = self.state.step, self.reporter.hub
        evaluations, state = self.evaluator.evaluate(self.state, final=final)
        moves_on = not final and self.evaluator.stage_passed(state, evaluations[0][0])
        if hub:
            revision = hub.revision(step, final)
            evaluations = [(event.replace(revision=revision), episodes) for event, episodes in evaluations]
        with self._committing():
            for event, episodes in evaluations:
                self.reporter.emit(event, episodes)
            write_atomically(self.layout.evaluation(step), summaries.evaluation_file(evaluations))
            self.reporter.flush_traces(step)
            self.state = state.replace(checkpointed=step, final=final)
            if moves_on:
                self._next_stage()
            self._save(checkpoint=True)
            checkpoints.publish_adapter(self.layout)
            self.reporter.emit(CheckpointSaved(step=step, path=self.layout.checkpoint(step).name))
            if hub:
                self.reporter.unpushed.add(step)
        self.reporter.write_report()
        started = time.perf_counter()
        self.reporter.push_checkpoints(self.state)
        self.state = self.state.replace(last_seconds=self.state.last_seconds | {"push": time.perf_counter() - started})
        self._prune()

    def _save_state(self) -> None:
        if self._whole and self.state.step != self._saved_step:
            with self._interrupts.held():
                self._save(checkpoint=False)
                self._prune()

    def _prune(self) -> None:
        """The warm start's checkpoint stays, since only against it can GRPO's own effect be measured."""
        warm_start = {1} if self.config.sft.examples else set()
        checkpoints.prune(self.layout, self.state, self.reporter.unpushed | warm_start)

    def _save(self, *, checkpoint: bool) -> None:
        step, worker = self.state.step, self.workers.worker
        # A resumed run starts with a clean record, as the user will have dealt with whatever stopped it.
        streaks = Streaks(flat=self.state.streaks.flat)
        state = self.state.replace(log_sizes=self.reporter.folder.sizes(), streaks=streaks)
        folder = self.layout.checkpoint(step) if checkpoint else self.layout.resume_state(step)
        checkpoints.save(folder, worker.local, worker.grpo.optimizer, state)
        self._saved_step = step
        self.schedule.saved()

    @contextmanager
    def _committing(self) -> Iterator[None]:
        with self._interrupts.held():
            self._whole = False
            yield
            self._whole = True

    def _close(self, status: Literal["complete", "stopped", "failed"], message: str) -> str:
        """Save and push all that can be, and give the last words."""
        self._interrupts.stopping()
        self._save_state()
        saved = self.layout.latest_state() is not None
        if status != "complete" and saved:
            message += f" The state after step {self._saved_step} is saved: run the command again with --resume."
            self.reporter.push_state(self._saved_step)  # first, as the process may be killed at any moment
        self.reporter.push_checkpoints(self.state)
        status = "failed" if self.reporter.unpushed else status
        self.reporter.emit(Finished(step=self.state.step, status=status, message=message))
        self.reporter.write_report()
        if saved and not self.reporter.unpushed:
            self.reporter.push_state(self._saved_step)  # only the logs are new
        return message
