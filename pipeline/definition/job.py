"""The class that users subclass."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from os import PathLike

    from pymongo.database import Database

    from pipeline.records.texts import Embeds

HOOKS = (
    "preprocess",
    "preprocess_batch",
    "lookup",
    "load_model",
    "length",
    "infer",
    "write",
    "setup_db",
)


class Job:
    """Four steps for each record. Every hook is optional; annotated attributes are options."""

    name: str = ""
    """Identifies the job in stored results. Default: the class name in lower case."""
    collection: str = ""
    """Where results go. Default: the job's name."""
    key: str | tuple[str, ...] | None = None
    """The field, dotted path or tuple of them that becomes the result's `_id`."""
    version: int | str = 1
    """Raise it to recompute what is stored."""
    thread_safe: bool = False
    """Whether `infer` and `write` may run in several threads at once."""
    merge: bool | Literal["upsert"] = False
    """Enrich existing documents instead of making new ones."""
    vectors: Literal["binary", "array"] = "binary"
    """How 1-D float32 and half arrays are stored."""

    _folder = ""
    _one_at_a_time = False  # Hooks gain nothing from batches, so no record shares a call.
    _writes_raw = False  # `write` gets what `infer` returned, not documents.

    if TYPE_CHECKING:
        model: Any

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def preprocess(self, record: dict[str, Any]) -> Any:
        """Turn a record into an item, `None` to drop it, or yield its parts."""
        return record

    def preprocess_batch(self, records: list[dict[str, Any]]) -> list[Any]:
        """Like `preprocess`, for work that is faster on lists: one item or `None` each."""
        from pipeline.definition.snapshots import snapshot

        return [snapshot(self.preprocess(record)) for record in records]

    def lookup(self, db: "Database[Any]", items: list[Any]) -> list[Any]:
        """Add data from MongoDB. Runs in several threads."""
        return items

    def load_model(self, device: str) -> Any:
        """Load the model on "cuda:0" or "cpu". The result, unless `None`, becomes `self.model`."""

    def length(self, item: Any) -> int:
        """The item's size, such as its tokens. Like lengths are batched together."""
        return 1

    def infer(self, items: list[Any]) -> list[Any] | dict[str, Any]:
        """Run the model. Return one dict for each item, in order, or one dict of columns."""
        return items

    def write(self, db: "Database[Any]", documents: list[Any]) -> None:
        """Define this to replace the default write. It may see a document more than once."""

    def setup_db(self, db: "Database[Any]") -> None:
        """Create indexes or reference data. Runs once per start."""

    def path(self, value: "str | PathLike[str]") -> Path:
        """Resolve a file name against the folder that the input came from."""
        return Path(self._folder, value).absolute()

    @staticmethod
    def from_functions(
        preprocess: Callable[..., Any] | None = None,
        lookup: Callable[..., Any] | None = None,
        infer: Callable[..., Any] | None = None,
        write: Callable[..., Any] | None = None,
        **attributes: Any,
    ) -> "Job":
        """A job that runs `a = preprocess(x); b = lookup(a); c = infer(a, b); write(c)`."""
        from pipeline.definition.functions import FunctionJob

        return FunctionJob.of(preprocess, lookup, infer, write, attributes)

    def _hooks(self) -> frozenset[str]:
        owners = [vars(self), *(vars(owner) for owner in type(self).__mro__ if owner is not Job)]
        hooks = {hook for hook in HOOKS if any(hook in names for names in owners)}
        forms = {"preprocess", "preprocess_batch"}
        nearest = next((names for names in owners if not forms.isdisjoint(names)), forms)
        if "preprocess_batch" not in nearest:  # A subclass's preprocess beats an inherited batch.
            hooks.discard("preprocess_batch")
        return frozenset(hooks)

    def _prepare(self) -> None:
        """Load what `preprocess` needs, so that a failure is the run's and not each record's."""

    def _check_options(self) -> None:
        """Refuse values that their types allow, but that cannot work."""

    def _unsalted(self, given: Collection[str]) -> set[str]:
        """The options that stay out of the fingerprint. `given` are those in the settings."""
        return set()

    def _reads(self) -> list[str]:
        return []

    def _embeds(self) -> "Embeds | None":
        return None

    def _advice(self) -> str:
        """A sentence for a run's closing lines. It is asked for once the model has loaded."""
        return ""

    def _is_lean(self) -> bool:
        """Whether the three methods below may stand in for `length` and `infer`."""
        return False

    def _divide(self, items: list[Any]) -> tuple[list[Any], list[Any]]:
        """What the model needs of each item, and the fields that are stored beside its result."""
        raise NotImplementedError

    def _lengths(self, inputs: list[Any]) -> list[int]:
        raise NotImplementedError

    def _columns(self, inputs: list[Any]) -> dict[str, Any]:
        raise NotImplementedError
