from pipeline.mongo.changes import has_buffered_events


def test_the_driver_tells_whether_its_last_reply_holds_more_events(replica_set):
    """It is a private call of pymongo's, so this must pass before that upper bound is raised."""
    articles = replica_set.client.buffered_events.articles
    with articles.watch(batch_size=2) as stream:
        assert not has_buffered_events(stream)
        articles.insert_many([{"_id": 1}, {"_id": 2}])
        articles.insert_one({"_id": 3})
        seen = [(next(stream)["documentKey"]["_id"], has_buffered_events(stream)) for _ in range(3)]
    assert seen == [(1, True), (2, False), (3, False)]
