"""`Use`: one ``pretrained`` entry of a net, with the model that it names."""

from dataclasses import dataclass
from pathlib import Path

from singax.base.files import display_path
from singax.job.document import Table
from singax.job.sections.origin import ModelOrigin
from singax.job.sections.pretrained import Pretrained, known_models
from singax.pretrained.hub import Repository
from singax.pretrained.model import Model


@dataclass(frozen=True)
class Use:
    """A ``pretrained`` entry, and its model's settings.

    Attributes:
        name: The entry's name, with which the names of its layers start.
        entry: The entry as it is written.
        keys: Those of its keys that other entries do not have.
        origin: What the job records of the model.
        resumed: Whether a run has recorded the model, so that its files may be gone.
    """

    name: str
    entry: Table
    keys: Pretrained
    origin: ModelOrigin
    model: Model
    resumed: bool

    @property
    def location(self) -> str | Path:
        """The model's folder, or ``NAME@COMMIT``."""
        return self.origin.model

    @property
    def title(self) -> str:
        """The model's name in error messages."""
        place = self.location
        return display_path(place) if isinstance(place, Path) else place.partition("@")[0]


def look_up(name: str, entry: Table, keys: Pretrained) -> Use:
    """Read the settings of an entry's model, or take those that the run has recorded."""
    # The text as written, since `keys.model` is a folder only while that folder exists.
    given = "@".join(str(part) for part in (entry["model"], keys.revision) if part is not None)
    known, meant = known_models(), f"{keys.model}@{keys.revision}"
    if stored := known.stored.get(given):
        moved = isinstance(keys.model, Path) and isinstance(stored.model, Path)
        origin = stored.model_copy(update={"model": keys.model}) if moved else stored
        return Use(name, entry, keys, origin, Model.from_texts(origin.files, "hidden"), True)
    if meant not in known.found:
        repository = Repository(keys.model, keys.revision)
        model = Model.read(repository, "hidden")
        known.found[meant] = ModelOrigin(model=repository.pinned, head="hidden", files=model.texts)
    origin = known.found[meant].model_copy(update={"given": given})
    return Use(name, entry, keys, origin, Model.from_texts(origin.files, "hidden"), False)
