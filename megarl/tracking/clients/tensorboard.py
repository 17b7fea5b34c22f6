"""TensorBoard."""

from collections.abc import Sequence

from megarl.config.tracking import TrackingConfig
from megarl.tracking.clients.client import Ending, Run, points
from megarl.tracking.ledger import Entry


class Tensorboard:
    """Every start writes the events anew, so none is left of the steps that a resume makes again."""

    run_id = "tensorboard"
    held: int | None = 0

    def __init__(self, config: TrackingConfig, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for earlier in (folder := run.folder / "tensorboard").glob("events.*.megarl"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder), filename_suffix=".megarl")

    def describe(self) -> None:
        """config.yaml lies beside the events."""

    def send(self, entries: Sequence[Entry]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for entry in entries:
            values = [{"tag": name, "simple_value": value} for name, value in points(entry).items()]
            self._writer.add_event(
                Event(wall_time=entry.timestamp, step=entry.step, summary={"value": values})
            )
        self._writer.flush()

    def end(self, ending: Ending) -> None:
        self._writer.close()
