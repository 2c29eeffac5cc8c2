"""What a pass tells the catalog, and learns from it."""

import copy
from datetime import UTC, datetime

import msgspec

from pipeline.catalog.entries import (
    InPlaceReading,
    JobEntry,
    Recipe,
    SourceEntry,
    new_epoch,
    read_entries,
    read_entry,
    save_entry,
)
from pipeline.catalog.upgrading import adopt_older_results
from pipeline.catalog.upstream import upstream_of
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db, primary
from pipeline.mongo.progress import listing, uuid_in
from pipeline.mongo.reading import source_of
from pipeline.protocol.orders import (
    Enroll,
    Identity,
    Look,
    NoteJudgement,
    Stamp,
    Standing,
    Upstream,
)
from pipeline.records.identity import short_digest


def stored_revision(db: Db, info: JobInfo) -> str:
    """The revision of the job's model that its stored results were made with, or ""."""
    entry = read_entry(db, info.collection, info.name)
    recipes = filter(None, (entry.recipe, entry.earlier) if entry else ())
    model = info.built_in.model if info.built_in else ""
    return next((each.revision for each in recipes if each.model == model), "")


def enroll(db: Db, info: JobInfo, order: Enroll) -> Standing:
    """Enters the job and its source in the catalog, before a pass."""
    before = read_entry(db, info.collection, info.name)
    recipe = _recipe(info, order)
    entry = copy.deepcopy(before) or JobEntry(info.name, info.collection, recipe, epoch=new_epoch())
    upstream, remarks = upstream_of(db, info, order)
    if before is None and not order.is_routine:
        if not order.is_empty:
            remarks += adopt_older_results(db, info, order)
        if info.is_named_after_script:
            remarks.append(
                f"The job is named {info.name!r}, after its script. A copy of the script under "
                "another name would write everything again, unless from_functions is given name=."
            )
    entry.use_recipe(recipe, order.is_empty)
    if recipe.revision and not entry.unmarked_revision:
        entry.unmarked_revision = order.revisions.of_main or "unknown"
    entry.merges, entry.has_own_write = bool(info.merge), info.custom_write
    source = SourceEntry(b"", "", b"")
    if order.origin:
        source = entry.use_source(order.origin)
        _use_query(entry, order)
        if not order.is_routine:
            entry.complete = False
    save_entry(db, entry, before)
    return standing_of(entry, source, upstream, remarks)


def standing_of(
    entry: JobEntry, source: SourceEntry, upstream: tuple[Upstream, ...], remarks: list[str]
) -> Standing:
    recipe, earlier = entry.recipe, entry.earlier
    other_options = earlier and earlier.version == recipe.version and earlier.salt != recipe.salt
    after = tuple(each.name for each in upstream)
    stamp = Stamp(source.digest, short_digest(recipe.revision), after, bool(other_options))
    return Standing(
        stamp,
        entry.current_revisions(recipe.revision),
        frozenset([source.digest, *source.inherited]),
        upstream,
        source.is_filter_changed,
        source.results_when_refused,
        tuple(remarks),
    )


def note_judgement(db: Db, info: JobInfo, order: NoteJudgement) -> None:
    if before := read_entry(db, info.collection, info.name):
        entry = copy.deepcopy(before)
        entry.use_judgement(order)
        save_entry(db, entry, before)


def note_complete(db: Db, info: JobInfo) -> None:
    before = read_entry(db, info.collection, info.name)
    # With another salt in the entry, another host has taken the job over.
    if before and before.recipe.salt == info.salt:
        entry = copy.deepcopy(before)
        entry.complete, entry.earlier = True, None
        entry.recipe.completed = entry.recipe.completed or datetime.now(UTC).replace(tzinfo=None)
        save_entry(db, entry, before)


def look(db: Db, info: JobInfo, order: Look) -> Identity:
    source = b""
    if query := order.query:
        source = uuid_in(listing(source_of(db, query).database, query.collection))
    is_in_place = query is not None and query.is_results
    results = source if is_in_place else uuid_in(listing(primary(db), info.collection))
    # A job that this one comes after may itself come after any other in the collection.
    entries = read_entries(db, info.collection, None if order.after else info.name)
    return Identity(source, results, b"".join(each.epoch for each in entries))


def _recipe(info: JobInfo, order: Enroll) -> Recipe:
    recipe = Recipe(info.label, False, info.version, info.salt, info.hidden_state, info.made_with)
    if facts := info.built_in:
        recipe.model, recipe.revision = facts.model, order.revisions.chosen
        if not facts.is_subclass:
            recipe.job, recipe.is_built_in = facts.task, True
            recipe.options = msgspec.json.decode(facts.options)
    return recipe


def _use_query(entry: JobEntry, order: Enroll) -> None:
    in_place = None
    if order.query and order.query.in_place:
        fields = order.query.fields
        in_place = InPlaceReading(None if fields is None else list(fields), list(order.after))
    if in_place != entry.in_place:
        entry.in_place, entry.epoch = in_place, new_epoch()
