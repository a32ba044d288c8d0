"""The one way to write an output: whole or not at all, by one run, and over nobody's work.

- `writing` claims a path, and yields a temporary file or folder that then takes its place.
- `claiming` alone holds the path through a long run, so that a refusal comes before the work.
- A `Kind` says how an earlier output is told from any other file.
- `replacing` is the atomic rename alone. It serves caches, whose files are named by their
  contents, so that two processes which write one entry write the same bytes.
- `rename` and `remove` wait for a file that Windows has in use.

docs/outputs.md states the rules for users.
"""

from gradloom.outputs.atomic import remove, rename, replacing
from gradloom.outputs.claims import claiming, writing
from gradloom.outputs.kinds import FolderKind, Kind

__all__ = ["FolderKind", "Kind", "claiming", "remove", "rename", "replacing", "writing"]
