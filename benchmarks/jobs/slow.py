import time

from pipeline import Job


class Slow(Job):
    def infer(self, items):
        time.sleep(0.004 * len(items))
        return [{"text": "x" * item.get("reply", 0)} for item in items]
