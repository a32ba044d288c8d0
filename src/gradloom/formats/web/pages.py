"""Joins HTML, CSS and JavaScript files into one page that needs nothing else.

A page that is opened from disk can neither fetch nor import, so all of it is inline. Its content
policy names its style and its script by their hashes, and allows no others.
"""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

THEME = Path(__file__).parent / "page" / "theme.css"

_IMPORT = re.compile(r'^import \{[^}]*\} from "(\.[^"]+)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def bundle(entry: Path) -> str:
    """A JavaScript module with all that it imports. Their top-level names must all differ."""
    parts: dict[Path, str] = {}

    def visit(path: Path) -> None:
        if path not in parts:
            source = read_source(path)
            for imported in _IMPORT.findall(source):
                visit((path.parent / imported).resolve())
            parts[path] = _IMPORT.sub("", source).replace("\n\n\n", "\n\n")

    visit(entry)
    *imported, own = parts.values()
    # The entry's opening comment introduces the whole.
    introduction, _, rest = own.partition("\n\n")
    return "\n".join([f"{introduction}\n", *(_EXPORT.sub("", part) for part in imported), rest])


def read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def as_json(value: Any) -> str:
    """JSON that is safe inside a <script> element, whatever text it holds."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def assemble(
    template: Path,
    *,
    title: str,
    styles: Sequence[Path],
    script: str,
    data: Mapping[str, str],
    may_connect: bool,
) -> bytes:
    """The page. Each item of `data` becomes an element with that id, and has no "<" in it.

    `script` is a module. With `may_connect`, it may reach the page's own server.
    """
    style = "\n".join(map(read_source, [THEME, *styles]))
    policy = [
        "default-src 'none'",
        f"script-src {_hash_of(script)}",
        f"style-src {_hash_of(style)}",
        "img-src data: blob:",
        *(["connect-src 'self'", "worker-src 'self'"] if may_connect else []),
        "base-uri 'none'",
        "form-action 'none'",
    ]
    head = [
        '<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{"; ".join(policy)}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<style>{style}</style>",
    ]
    tail = [f'<script type="text/plain" id="{name}">{text}</script>' for name, text in data.items()]
    tail.append(f'<script type="module">{script}</script>')
    page = Template(read_source(template)).substitute(
        head="\n".join(head), title=html.escape(title), tail="\n".join(tail)
    )
    return page.encode(errors="replace")  # a title from a file's name may not be valid Unicode


def _hash_of(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
