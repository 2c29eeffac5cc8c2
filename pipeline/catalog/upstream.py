"""The jobs that an in-place job comes after."""

from pipeline.catalog.entries import JobEntry, read_entries
from pipeline.core.errors import JobsInALoop, UsageError, suggestion
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db
from pipeline.protocol.orders import Enroll, Upstream


def upstream_of(db: Db, info: JobInfo, order: Enroll) -> tuple[tuple[Upstream, ...], list[str]]:
    """The jobs that `--after` names and those that they come after, with remarks for the user."""
    if not order.after:
        return (), []
    entries = {each.name: each for each in read_entries(db, info.collection)}
    names: dict[str, None] = {}

    def visit(path: list[str], after: list[str]) -> None:
        for name in after:
            if name in path:
                raise JobsInALoop(
                    f"The jobs would wait for each other for ever: {' after '.join([*path, name])}."
                    " Leave out one --after."
                )
            names[name] = None
            if (entry := entries.get(name)) and entry.in_place:
                visit([*path, name], entry.in_place.after)

    visit([info.name], list(order.after))
    remarks = []
    for name in order.after:
        if name in entries:
            continue
        unknown = f"No job named {name!r} has worked in {info.collection} yet."
        if not order.is_live:
            others = entries.keys() - {info.name}
            raise UsageError(f"{unknown} {suggestion(name, sorted(others))} Run that job first.")
        remarks.append(f"{unknown} Every document waits for it.")
    known = (name for name in names if name in entries or name in order.after)
    return tuple(_upstream(name, entries.get(name)) for name in known), remarks


def _upstream(name: str, entry: JobEntry | None) -> Upstream:
    if entry is None:
        return Upstream(name, salt=b"")  # No fingerprint matches that.
    if entry.in_place is None:
        return Upstream(name)
    recipe, fields = entry.recipe, entry.in_place.fields
    read = None if fields is None else tuple(fields)
    revisions = entry.current_revisions(recipe.revision)
    return Upstream(name, recipe.salt, recipe.hidden_state, read, revisions)
