"""Real time series to learn delays from.

The lynx and El Niño series ship with the package. The others are downloaded on first use into a
cache folder, which the environment variable ``NDDEKIT_DATA`` overrides. It may be read-only once
filled.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pooch

from nddekit.reader import read

__all__ = ["blowflies", "download", "el_nino", "heater", "lynx", "missing"]

_SOURCES = {  # file: (address, SHA-256)
    "blowflies.csv": (
        "https://raw.githubusercontent.com/kingaa/pomp/"
        "a5fec2ae7959d292be2717db6d1858c50715aa02/data/blowflies.csv",
        "be3b4dffae2486ad2f4d37bfbf53103829a197caed1da7c367d7c212d1b6f70a",
    ),
    "data_step_test.csv": (
        "https://raw.githubusercontent.com/APMonitor/arduino/"
        "f36e65a70dd7122d1829883899e40e56bf6c4279/"
        "2_Regression/1st_order_SISO/SciPy_solution/data_step_test.csv",
        "f3370c07bde8546ce5e3205c0e61e32a0b4cb422ffd3d54a4c23f8a80857b731",
    ),
}


class DownloadError(OSError):
    """A data set could not be fetched. A notebook shows the message without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def lynx() -> pd.DataFrame:
    """Lynx trapped in the Mackenzie River district of Canada: `year` (1821-1934) and `count`.

    From Brockwell and Davis, *Time Series: Theory and Methods* (1991), series G, as distributed
    with R. See Campbell and Walker, J. R. Statist. Soc. A 140 (1977).

    >>> lynx().shape
    (114, 2)
    """
    return read(Path(__file__).with_name("lynx.csv"))


def el_nino() -> pd.DataFrame:
    """Monthly sea temperature off Peru, in the Niño 1+2 region, from 1950 to 2010.

    The columns are `month` (0 is January 1950), `year` (with its fraction), `temperature` in °C,
    and `anomaly`, the temperature less the mean for that month of the year. From the US National
    Oceanic and Atmospheric Administration (public domain), as distributed with statsmodels.

    >>> el_nino().shape
    (732, 4)
    """
    by_year = pd.read_csv(Path(__file__).with_name("elnino.csv"), index_col="YEAR")
    table = pd.DataFrame({"month": range(by_year.size)})
    return table.assign(
        year=by_year.index[0] + table["month"] / 12,
        temperature=by_year.to_numpy().ravel(),
        anomaly=(by_year - by_year.mean()).to_numpy().ravel(),
    )


def blowflies(experiment: int = 1) -> pd.DataFrame:
    """Adult sheep blowflies in one of Nicholson's four laboratory populations: `day` and `count`.

    From Nicholson, Aust. J. Zool. 2 (1954) and Cold Spring Harb. Symp. Quant. Biol. 22 (1957),
    as distributed with the R package pomp (GPL-3). Some counts are 0, experiment 1 lacks
    day 109, and experiment 4 changes character after day 400.
    """
    if experiment not in (1, 2, 3, 4):
        raise ValueError(f"experiment is {experiment!r}, but must be 1, 2, 3 or 4.")
    table = read(_fetch("blowflies.csv"))
    return table.loc[table["set"] == experiment, ["day", "count"]].reset_index(drop=True)


def heater() -> pd.DataFrame:
    """A step test of a small heater: `time`, `command` and `temperature`.

    From APMonitor's Temperature Control Lab (Apache-2.0). The source states no units; the values
    suggest seconds and kelvin.
    """
    return read(_fetch("data_step_test.csv")).set_axis(["time", "command", "temperature"], axis=1)


def download() -> list[Path]:
    """Fill the cache, for work offline, and return the paths of its files."""
    return [_fetch(name) for name in _SOURCES]


def missing() -> list[str]:
    """Names of the files that are not in the cache. Never uses the network."""
    return [name for name in _SOURCES if not (_cache().abspath / name).is_file()]


def _cache() -> pooch.Pooch:
    return pooch.create(
        pooch.os_cache("nddekit"),
        base_url="",
        env="NDDEKIT_DATA",
        urls={name: url for name, (url, _) in _SOURCES.items()},
        registry={name: digest for name, (_, digest) in _SOURCES.items()},
    )


def _fetch(name: str) -> Path:
    cache = _cache()
    try:
        with _quiet():
            return Path(cache.fetch(name))
    except ValueError:  # how pooch reports a wrong hash
        cause = "what arrived is not that file (a sign-in page, perhaps)"
    except PermissionError:
        cause = "its folder cannot be written (NDDEKIT_DATA names another)"
    except OSError:
        cause = "the server could not be reached, or refused"
    path = cache.abspath / name
    there = "The copy that you have differs from the original. " if path.exists() else ""
    raise DownloadError(
        f"{there}Could not download {name}: {cause}.\n"
        f"Save {cache.get_url(name)}\nas {path}, and run this again."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Without pooch's report of each download, which would stand above our own message."""
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
