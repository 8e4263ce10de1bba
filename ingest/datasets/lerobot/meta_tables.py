"""Finds the files of a table in meta/, in whichever of the known forms it is stored."""

import posixpath

from ingest.datasets.lerobot.diagnosis import names_in
from ingest.errors import DataError
from ingest.storage.files import Store

# What follows a table's name. FOLDER stands for the parquet files below a folder of that name.
LINES, PARQUET, FOLDER = ".jsonl", ".parquet", "/"
_FORMS = (FOLDER, PARQUET, LINES, ".json")


def find_table(store: Store, table: str, usual_form: str) -> list[str]:
    """Returns the names of a table's files: some parquet files, one JSON file, or none."""
    stem = f"meta/{table}"
    is_lines = usual_form == LINES
    for form in dict.fromkeys([usual_form, *(reversed(_FORMS) if is_lines else _FORMS)]):
        if form == FOLDER:
            if names := [name for name in store.files_under(stem) if name.endswith(PARQUET)]:
                return names
        elif store.exists(stem + form):
            return [stem + form]
    starts = f"{stem}.", f"{stem.removesuffix('s')}."
    others = [name for name in names_in(store, "meta") if name.lower().startswith(starts)]
    if others := others + store.files_under(stem):
        raise DataError(
            f"{store.label(others[0])} is not in a form or under a name that is read. Store the "
            f"table as {stem}{LINES} or {stem}{PARQUET}."
        )
    if strays := [name for name in (table + LINES, table + PARQUET) if store.exists(name)]:
        raise DataError(
            f"{store.label(strays[0])} is outside meta/. Move it to "
            f"{posixpath.join('meta', strays[0])}."
        )
    return []
