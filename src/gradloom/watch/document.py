"""A run's page as one HTML document. The live page and the report differ only in their data."""

from pathlib import Path

from gradloom.formats.web.pages import as_json, assemble, bundle, read_source

_PAGE = Path(__file__).parent / "page"
_CHARTS = _PAGE / "uplot"  # uPlot 1.6.32, as the npm registry has it


def document(title: str, sections: str | None = None) -> bytes:
    """With `sections`, as JSON, it is a report. Without, it asks its server for them."""
    charts = f"/* uPlot\n{read_source(_CHARTS / 'LICENSE')}*/\n"
    charts += read_source(_CHARTS / "uPlot.iife.min.js")
    return assemble(
        _PAGE / "index.html",
        title=title,
        styles=[_CHARTS / "uPlot.min.css", _PAGE / "page.css"],
        script=f"{charts}\n{bundle(_PAGE / 'page.js')}",
        data={} if sections is None else {"sections": sections},
        may_connect=sections is None,
    )


def live_document() -> bytes:
    return document("Training")


def service_worker() -> bytes:
    """The script that gives a tab the live page, without any data, once the server has gone."""
    page = as_json(live_document().decode())
    return f"const PAGE = {page};\n\n{read_source(_PAGE / 'worker.js')}".encode()
