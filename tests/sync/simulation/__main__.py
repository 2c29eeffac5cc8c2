import sys

from tests.sync.simulation.episodes import run_until

seeds, dealt = run_until(int(sys.argv[1]))
print(f"{seeds:,} seeds passed:", ", ".join(f"{count:,} {what}" for what, count in dealt.items()))
