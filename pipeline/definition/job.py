"""The class that users subclass."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from os import PathLike

    from pymongo.database import Database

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
INPUT_FOLDER = "__input_folder__"  # The engine sets it, under a name that no subclass has.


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

    def infer(self, items: list[Any]) -> list[Any] | dict[str, Any] | Awaitable[Any]:
        """Run the model. Return one dict for each item, in order, or one dict of columns.

        Define it with `async def` to call a remote model, many times at once.
        """
        return items

    def write(self, db: "Database[Any]", documents: list[Any]) -> None:
        """Define this to replace the default write. It may see a document more than once."""

    def setup_db(self, db: "Database[Any]") -> None:
        """Create indexes or reference data. Runs once per start."""

    def path(self, value: "str | PathLike[str]") -> Path:
        """Resolve a file name against the folder that the input came from."""
        return Path(vars(self).get(INPUT_FOLDER, ""), value).absolute()

    @staticmethod
    def from_functions(
        preprocess: Callable[..., Any] | None = None,
        lookup: Callable[..., Any] | None = None,
        infer: Callable[..., Any] | None = None,
        write: Callable[..., Any] | None = None,
        **attributes: Any,
    ) -> "Job":
        """A job that runs `a = preprocess(x); b = lookup(a); c = infer(a, b); write(c)`."""
        from pipeline.definition.functions import ATTRIBUTE, LoopFunctions

        steps = {"preprocess": preprocess, "lookup": lookup, "infer": infer, "write": write}
        functions = LoopFunctions(steps, caller=sys._getframe(1).f_globals)
        job = Job(**{"name": functions.script_name, **functions.hooks(), **attributes})
        vars(job)[ATTRIBUTE] = functions
        if "name" in attributes:
            functions.script_name = ""
        return job


def hooks_of(job: Job) -> frozenset[str]:
    """The hooks that the job defines."""
    owners = [vars(job), *(vars(owner) for owner in type(job).__mro__ if owner is not Job)]
    hooks = {hook for hook in HOOKS if any(hook in names for names in owners)}
    forms = {"preprocess", "preprocess_batch"}
    nearest = next((names for names in owners if not forms.isdisjoint(names)), forms)
    if "preprocess_batch" not in nearest:  # A subclass's preprocess beats an inherited batch.
        hooks.discard("preprocess_batch")
    return frozenset(hooks)
