"""Finds or fetches the private server's mongod, whose licence keeps it out of this package."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import platformdirs

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.host.locks import Lock

SERIES = "8.0"
# mongod 8's allocator clashes with Linux 6.19 and later unless glibc keeps rseq to itself.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.pthread.rseq=1"}


def find_mongod() -> Path:
    home = platformdirs.user_cache_path("pipeline")
    prefix = home / f"mongodb-{SERIES}"
    complete = prefix / ".complete"
    if not complete.exists():
        if (found := shutil.which("mongod")) and _is_of_series(found):
            return Path(found)
        home.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Lock(home / "install.lock")) as lock:
            lock.acquire(wait=True)
            if not complete.exists():
                _install(prefix, home / "packages")
                complete.touch()
    return prefix / "bin/mongod"


def _is_of_series(mongod: str) -> bool:
    environment = os.environ | ENVIRONMENT
    shown = subprocess.run([mongod, "--version"], capture_output=True, text=True, env=environment)
    return f"db version v{SERIES}." in shown.stdout


def _install(prefix: Path, cache: Path) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import rattler

    async def fetch() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [f"mongodb {SERIES}.*"],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache, show_progress=False)

    log.say(f"Installing MongoDB {SERIES} from conda-forge into {prefix}. This happens once...")
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs a loop.
            thread.submit(asyncio.run, fetch()).result()
    except Exception as error:
        raise CannotFinish(
            f"Cannot install MongoDB from conda-forge: {error}. Check the network, put a "
            f"mongod {SERIES} on PATH, or pass --uri to use a server of your own."
        ) from None
    shutil.rmtree(cache, ignore_errors=True)
