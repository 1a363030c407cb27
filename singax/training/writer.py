"""Where the loop's records and checkpoints go."""

import logging
from contextlib import closing

from singax.runs.checkpoints import Checkpoint
from singax.runs.folder import RunFolder
from singax.runs.logs import Logs, Record
from singax.runs.remote import Unreachable

log = logging.getLogger("singax")


class Journal:
    """Keeps nothing, as suits every process but the leader."""

    def write(self, record: Record) -> None:
        pass

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Start writing a checkpoint; then all but ``keep`` go."""

    def close(self) -> None:
        """Return when all is written, or raise the failure. A second call does nothing."""


class FolderJournal(Journal):
    """Opens a run folder to go on from the checkpoint of ``step``, or from the start."""

    def __init__(self, folder: RunFolder, step: int | None) -> None:
        folder.checkpoints.tidy(-1 if step is None else step)
        self._folder, self._logs = folder, Logs(folder.path, step)
        self.tested, self._open = self._logs.tested, True
        folder.publish()

    def write(self, record: Record) -> None:
        self._logs.write(record)
        self._send_logs(urgent=False)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        self._logs.sync()
        self._send_logs(urgent=True)
        self._folder.checkpoints.save(checkpoint, keep)

    def close(self) -> None:
        if self._open:
            self._open = False
            with closing(self._logs):
                self._folder.checkpoints.wait()
            self._send_logs(urgent=True)

    def _send_logs(self, *, urgent: bool) -> None:
        """A store that is out of reach for a moment must not cost the run or its checkpoint."""
        try:
            self._folder.publish(urgent=urgent)
        except Unreachable as error:
            log.warning("%s; the logs there are behind", error)
