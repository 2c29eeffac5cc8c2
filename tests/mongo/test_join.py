import re

import pytest

from pipeline import join


@pytest.fixture
def products(project):
    project.db.products.insert_many(
        [
            {"_id": 1, "name": "kettle", "tags": ["hot", "kitchen"], "maker": {"code": "x"}},
            {"_id": "1", "name": "lamp", "tags": ["hot"], "maker": {"code": "y"}},
        ]
    )
    return project.db.products


def joined(collection, values, **options):
    items = [{"ref": {"value": value}} for value in values]
    return [item["found"] for item in join(collection, items, "ref.value", "found", **options)]


def test_values_match_by_bson_equality(products):
    found = joined(products, [1, 1.0, "1", True, None, 2], fields=["name"])
    assert [each and each["name"] for each in found] == [*["kettle"] * 2, "lamp", None, None, None]
    assert found[0] == {"_id": 1, "name": "kettle"}


def test_a_value_is_never_a_query(products):
    assert joined(products, [{"$ne": None}, re.compile(".*"), [1]]) == [None] * 3
    assert joined(products, [{"$regex": "."}], by="name", many=True) == [[]]


def test_many_gives_every_match_also_inside_arrays_and_paths(products):
    found = joined(products, ["hot", "kitchen", "cold"], by="tags", many=True, fields=["name"])
    assert [[each["name"] for each in some] for some in found] == [
        ["kettle", "lamp"],
        ["kettle"],
        [],
    ]
    assert joined(products, ["y"], by="maker.code")[0]["name"] == "lamp"


def test_each_item_gets_a_document_of_its_own(products):
    first, second = joined(products, [1, 1])
    first["tags"].clear()
    assert second["tags"] == ["hot", "kitchen"]


def test_a_batch_makes_one_query(project, products):
    project.db.command("profile", 2)
    joined(products, range(3000))
    assert project.db.system.profile.count_documents({"ns": products.full_name}) == 1


def test_a_collection_that_ignores_case_matches_as_its_server_does(project):
    teas = project.db.create_collection("teas", collation={"locale": "en", "strength": 2})
    teas.insert_many([{"_id": "tea", "tags": ["Hot"], "n": 1}, {"_id": "mate", "tags": ["HOT"]}])
    assert joined(teas, ["tea", "TEA", "x", 3], fields=["n"]) == [
        *[{"_id": "tea", "n": 1}] * 2,
        *[None] * 2,
    ]
    found = joined(teas, ["hot"], by="tags", many=True, fields=["n"])
    assert found == [[{"_id": "tea", "n": 1}, {"_id": "mate"}]]
