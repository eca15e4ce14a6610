"""Print what a served chat with many photos costs. docs/benchmarks.md has the table.

python tests/benchmark/photo_chat.py [OTHER_CHECKOUT]

With another checkout, such as the last release, each cell also has that one's figure, and the
ratio. Each chat has a process of its own, photo_worker.py, which needs Linux.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "helpers")]  # Recipes are used from the clone.

from run import number, photo, table  # noqa: E402
from workers import POSTGRES, new_postgres  # noqa: E402

ROWS = {  # Each title, with the chat and the figure that it shows.
    "A team's text turn, s of CPU": ("team", "cpu"),
    "One agent's text turn, s of CPU": ("agent", "cpu"),
    "Written by a team's text turn, MB": ("team", "written"),
    "Written by one agent's text turn, MB": ("agent", "written"),
    "The growth of the team's peak memory, MB": ("team", "memory"),
    "An edit of the team's first message, s": ("team", "edit"),
    "The slowest turn of a small chat beside the team, s": ("team", "beside"),
}


def measure(checkout, database, who, photos):
    """Return the figures of one chat, in a new database."""
    server = new_postgres() if database == "PostgreSQL" else nullcontext("sqlite:///sessions.db")
    with tempfile.TemporaryDirectory(dir=".") as folder, server as url:
        printed = subprocess.check_output(
            [sys.executable, ROOT / "tests" / "benchmark" / "photo_worker.py", url, who, *photos],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(Path(checkout).resolve())},
        )
    return json.loads(printed)


def column(checkouts, database, photos):
    figures = {
        who: [measure(checkout, database, who, photos) for checkout in checkouts]
        for who in ("team", "agent")
    }
    for who, name in ROWS.values():
        ours, *others = [each[name] for each in figures[who]]
        against = [f" against {number(theirs)}: {theirs / ours:,.1f} times" for theirs in others]
        yield number(ours) + "".join(against)


def main(*others, size=(4000, 3000), count=30):
    databases = ["SQLite", "PostgreSQL"] if POSTGRES else ["SQLite"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        photos = [Path(folder, f"{seed}.jpg").resolve() for seed in range(count)]
        for seed, path in enumerate(photos):
            path.write_bytes(photo(size, seed))
        head = f"{count} photos of {photos[0].stat().st_size / 1e6:.1f} MB"
        columns = [list(column([ROOT, *others], each, photos)) for each in databases]
    table([head, *databases], zip(ROWS, *columns, strict=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
