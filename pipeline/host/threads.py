"""How many threads the numerical libraries may use. A number that the user has set always wins."""

import os

_OMP, _MKL, _OPENBLAS = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
# The variables that each library obeys, the strongest first.
TORCH = _MKL, _OMP
BLAS = _OPENBLAS, _MKL, _OMP
OPENVINO = (_OMP,)

_OVERRIDING_OMP = _OPENBLAS, _MKL, "NUMEXPR_NUM_THREADS"
_OTHERS = "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"
_VARIABLES = _OMP, *_OVERRIDING_OMP, *_OTHERS
# It lists each NAME=value that we set for a child, so that the child can tell ours from the user's.
_SET_BY_US = "_PIPELINE_THREADS"


def users_variables() -> dict[str, str]:
    ours = os.environ.get(_SET_BY_US, "").split()
    values = {name: os.environ.get(name, "") for name in _VARIABLES}
    return {
        name: value for name, value in values.items() if value and f"{name}={value}" not in ours
    }


def users_count(names: tuple[str, ...]) -> int | None:
    """The number in the first of these variables that the user has set."""
    variables = users_variables()
    for name in names:
        count = variables.get(name, "").partition(",")[0].strip()  # OpenMP takes a list.
        if count.isdecimal() and int(count) > 0:
            return int(count)
    return None


def limited_environment(count: int) -> dict[str, str]:
    """The environment for a child whose libraries get `count` threads, unless the user has said."""
    users = users_variables()
    ours = {name: str(count) for name in _VARIABLES if name not in users}
    if _OMP in users:
        ours = {name: value for name, value in ours.items() if name not in _OVERRIDING_OMP}
    inherited = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    listing = " ".join(f"{name}={value}" for name, value in ours.items())
    return inherited | users | ours | {_SET_BY_US: listing}
