"""Notes what a store is made from, so that files for later dates can be added without reading all the others again."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from esmdriver import files
from esmdriver.preparation.product import Product
from esmdriver.rundir import fingerprints
from esmdriver.rundir.completeness import NOTES

FILE = f"{NOTES}/origins.json"


def note_origins(store: Path, product: Product, inputs: Mapping[str, str]) -> None:
    """Writes a fingerprint of each input into the store, whose records must be known to agree with them."""
    origins = {"files": _marks(inputs), "end": product.end, "records": _source_records(product, product.end)}
    files.write_json(store / FILE, origins)


def are_only_added_to(store: Path, product: Product, inputs: Mapping[str, str]) -> bool:
    """Returns whether all of the store's files are as they were, and any new ones add no record within its dates."""
    try:
        origins = json.loads((store / FILE).read_text())
    except (OSError, ValueError):
        return False
    records = _source_records(product, origins["end"])
    return records is not None and records == origins["records"] and set(origins["files"]) <= set(_marks(inputs))


def _marks(inputs: Mapping[str, str]) -> list[str]:
    return sorted(fingerprints.summary({path: fingerprint}) for path, fingerprint in inputs.items())


def _source_records(product: Product, end: int) -> list[int] | None:
    """Returns how many of its source's records each variable has before `end`, or None if any depends on more."""
    counts = []
    for variable in product.variables:
        times = variable.source_times
        if times is None:
            return None
        counts.append(int(np.count_nonzero((times > product.start) & (times < end))))
    return counts
