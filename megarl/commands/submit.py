"""`megarl submit`."""

from collections.abc import Sequence

from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder
from megarl.slurm.container import check_image
from megarl.slurm.queue import check_can_submit, submit
from megarl.slurm.request import log_path, planned_placement
from megarl.slurm.script import batch_script, job_config, state_folder
from megarl.tracking.trackers import catch_up


def run_submission(source: str, overrides: Sequence[str], dry_run: bool) -> None:
    config = read_config(source, overrides)
    script = batch_script(config)  # its refusals come before any download
    if dry_run:
        print(script, end="")
        return
    state, log = state_folder(config), log_path(config)
    check_can_submit(state)
    check_image(config)
    config, run = _with_fetched_model(config), RunFolder(config.run.dir)
    if run.holds_finished(job_config(config)):
        print(f"This run has already finished. Its model is in {run.final}. For a new one, set run.dir.")
        catch_up(config.tracking, run.path, print)
        return
    try:
        for folder in (state, log.parent):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. Set run.dir elsewhere.") from None
    print(f"Submitted job {submit(batch_script(config), state)}. Its output goes to {log}.")


def _with_fetched_model(config: Config) -> Config:
    """Names the model by its folder, so that every start finds this revision, with no network."""
    from megarl.data.run_data import read_run_data
    from megarl.data.tokenizer import Tokenizer
    from megarl.model.layout import check_layout
    from megarl.pipelines.loading import Pipeline
    from megarl.weights.source import fetch_model, open_outline

    outline = open_outline(config.model.path)
    check_layout(outline.config, config.parallel, config.rollout.tensor_parallel, planned_placement(config))
    tokenizer = Tokenizer(outline.folder, Pipeline(config.rollout).tools, config.data.chat_template_kwargs)
    read_run_data(config, outline.config.max_position_embeddings, tokenizer, print)
    model = config.model.model_copy(update={"path": str(fetch_model(config.model.path).absolute())})
    return config.model_copy(update={"model": model})
