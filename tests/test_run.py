def test_smoke(project):
    project.job("""
        class Results(Job):
            key = "id"
            def infer(self, items):
                return [{"double": 2 * item["id"]} for item in items]
    """)
    project.records(3)
    assert project.run().counts == {"stored": 3}
    assert project.stored() == [{"_id": n, "double": 2 * n} for n in range(3)]
