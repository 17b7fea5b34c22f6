"""The training loop. Every rank runs all of it."""

from collections import deque
from typing import NoReturn

from megarl.algorithms.controllers import learning_rate
from megarl.checkpoints.saver import Saver
from megarl.errors import UserError
from megarl.job import Job
from megarl.platform.device import wait_for_device
from megarl.platform.gauges import memory_in_use
from megarl.records import Group
from megarl.rollout.filling import fill
from megarl.runtime.pulse import StoppedError
from megarl.seeding import seed_users_code
from megarl.tracking.mismatch import MISMATCH, MismatchGuard
from megarl.tracking.rates import rates
from megarl.tracking.recorder import Recorder
from megarl.tracking.tally import Tally
from megarl.weights.export import export_model


def train(job: Job, recorder: Recorder) -> None:
    saver, terminal = Saver(job), recorder.terminal
    guard = MismatchGuard(job.config.run, recorder.history(MISMATCH))
    try:
        while (number := job.learner.version + 1) <= job.config.run.steps:
            if job.config.eval.is_due(job.learner.version):
                evaluate(job, recorder)
            if job.stream.is_exhausted:
                terminal.say("Every task is solved and retired, so the run ends here.")
                break
            with terminal.working_on(f"step {number}"):
                metrics, groups = step(job)
                recorder.step(number, metrics, groups)
                if (complaint := guard.complaint(metrics[MISMATCH])) and number < job.config.run.steps:
                    _give_up(complaint, saver, saves=not guard.has_complained_before)
                saver.step_ended()
        saver.save()
        evaluate(job, recorder)
    except StoppedError as stopped:
        with terminal.working_on("saving before the stop (Ctrl-C again ends at once)"):
            saver.save()
            saver.wait()
        recorder.stop(stopped.stop, saver.saved_step)
        raise
    with terminal.working_on("saving the model"):
        saver.wait()
        save_final(job, recorder)
    recorder.finish()


def step(job: Job) -> tuple[dict[str, float], list[Group]]:
    """Returns the whole job's metrics, and the groups that this rank graded."""
    config, tally = job.config, Tally()
    seed_users_code(f"{config.run.seed}/{job.learner.version}/{job.world.rank}")
    job.collector.desk.tally_caches(Tally())  # an evaluation's do not count
    batch = job.learner.new_batch(tally)
    selection, metrics = fill(batch, job.stream, job.collector, config.rollout, config.algorithm, tally)
    _tally_memory(job, tally)
    lr = learning_rate(config.optimizer, job.learner.version + 1, config.run.steps)
    metrics |= job.learner.learn(batch, selection, lr, tally)
    _end_phase("train", job, tally)
    job.handover.to_engine()
    _end_phase("sync", job, tally)
    job.collector.desk.tally_caches(tally)
    metrics = Tally.merge(job.world.gather(tally.settled())) | metrics
    return metrics | rates(metrics, job.peak_flops), batch.groups


def evaluate(job: Job, recorder: Recorder) -> None:
    """Once for each step, however often the run is resumed."""
    if job.evaluator and not recorder.has_evaluated(version := job.learner.version):
        with recorder.terminal.working_on("evaluating"):
            recorder.evaluation(version, job.evaluator.evaluate(version))
            # The engine forgets its prefix cache, which would change how the next step's samples round.
            job.handover.to_trainer()
            if version < job.config.run.steps:
                job.handover.to_engine()


def save_final(job: Job, recorder: Recorder) -> None:
    job.handover.to_trainer()
    weights = job.learner.trainer.weights(job.config.rollout.sync_bucket_mb)
    if recorder.folder:
        with recorder.folder.writing_final() as folder:
            export_model(weights, job.source, folder)
    else:
        deque(weights, maxlen=0)  # rank 0 needs the others' shards
    job.world.barrier()


def _end_phase(name: str, job: Job, tally: Tally) -> None:
    wait_for_device()
    tally.end_phase(name)
    _tally_memory(job, tally)


def _tally_memory(job: Job, tally: Tally) -> None:
    tally.peak("memory/peak_gb", memory_in_use(job.world.device) / 1e9)


def _give_up(reason: str, saver: Saver, saves: bool) -> NoReturn:
    """A batch job requeues itself for as long as new checkpoints appear, so a repeat must not save."""
    if saves:
        saver.step_ended()
        saver.save()
    saver.wait()
    raise UserError(f"{reason} Step {saver.saved_step} is saved, and the run resumes from there.")
