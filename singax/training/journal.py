"""Where the loop's records and checkpoints go."""

from singax.runs.checkpoints import Checkpoint
from singax.runs.folder import RunFolder
from singax.runs.logs import Logs, Record


class Journal:
    """Keeps nothing, as suits every process but the leader."""

    def write(self, record: Record) -> None:
        pass

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Start writing a checkpoint; then all but ``keep`` go."""

    def close(self) -> None:
        """Return when all is written, or raise the failure."""


class FolderJournal(Journal):
    """Opens a run folder to go on from the checkpoint of ``step``, or from the start."""

    def __init__(self, folder: RunFolder, step: int | None) -> None:
        folder.checkpoints.tidy(-1 if step is None else step)
        self._folder, self._logs = folder, Logs(folder.path, step)
        self.tested = self._logs.tested
        folder.publish()

    def write(self, record: Record) -> None:
        self._logs.write(record)
        self._folder.publish(urgent=False)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        self._logs.sync()
        self._folder.publish()
        self._folder.checkpoints.save(checkpoint, keep)

    def close(self) -> None:
        try:
            self._folder.checkpoints.wait()
        finally:
            self._logs.close()
        self._folder.publish()
