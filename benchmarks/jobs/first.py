from pipeline import Job


class First(Job):
    key = "id"

    def infer(self, items):
        print("infer was called")
        return items
