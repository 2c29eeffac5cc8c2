"""A job whose records say what it does with them, and the plain loop that it must agree with."""

JOB = """
    import ctypes

    def at(stage, item):
        if item.get("fails") == stage:
            raise ValueError(f"planted in {stage}")
        if item.get("crashes") == stage:
            ctypes.string_at(0)
        return item

    class Results(Job):
        key, thread_safe = "id", True

        def preprocess(self, record):
            at("preprocess", record).pop("id")  # So that items repeat, for reuse.
            if "parts" not in record:
                return record
            parts = range(record["parts"])
            # Only the last part is faulty, so that the others have results by then.
            sound = {"values": record["values"]}
            return ({**(record if n == parts[-1] else sound), "n": n} for n in parts)

        def lookup(self, db, items):
            return join(db.nothing, [at("lookup", item) for item in items], on="n", into="found")

        def infer(self, items):
            results = [{**at("infer", item).pop("values"), "n": item.get("n")} for item in items]
            for item, result in zip(items, results):
                if item.get("fails") == "write":
                    result["forbidden"] = True
            return results
"""
STAGES = "preprocess", "lookup", "infer", "write"


def forbid_planted_results(db):
    """Has the server itself refuse what is planted in write, halfway through a record's parts."""
    db.create_collection("results", validator={"forbidden": {"$exists": False}})


def random_record(chance, key, with_parts, failure_rate):
    names = chance.sample("abc", chance.randint(1, 2))
    record = {"id": key, "values": {name: chance.randrange(2) for name in names}}
    if chance.random() < 0.3:
        record["parts"] = chance.randrange(4) if with_parts else 0
    if chance.random() < failure_rate and record.get("parts") != 0:
        record["fails"] = chance.choice(STAGES)
    return record


class SerialModel:
    def __init__(self, merged_into=None):
        self._base = merged_into
        self.latest = {}  # By key: the record whose results are stored.
        self.failed = {}  # By key: the record whose failure is open.

    def run(self, records, force=False):
        """Returns the counts that are not zero."""
        last = {record["id"]: record for record in records}
        outcomes = ["duplicate"] * (len(records) - len(last))
        outcomes += [self._outcome(key, record, force) for key, record in last.items()]
        return {name: outcomes.count(name) for name in set(outcomes)}

    def stage_of_failures(self):
        return {key: each.get("fails") or each["crashes"] for key, each in self.failed.items()}

    def documents(self):
        if self._base is not None:
            results = {key: {**each["values"], "n": None} for key, each in self.latest.items()}
            return by_id({**each, **results.get(each["_id"], {})} for each in self._base)
        return by_id(
            {"_id": key if n is None else {"key": key, "part": n}, **record["values"], "n": n}
            for key, record in self.latest.items()
            for n in (range(record["parts"]) if "parts" in record else [None])
        )

    def _outcome(self, key, record, force):
        self.failed.pop(key, None)
        if self.latest.get(key) == record and not force:
            return "unchanged"
        if "fails" in record or "crashes" in record:
            self.failed[key] = record
            return "failed"
        if record.get("parts") == 0:
            self.latest.pop(key, None)
            return "dropped"
        self.latest[key] = record
        return "stored"


def by_id(documents):
    return {str(document["_id"]): document for document in documents}
