"""`megarl report`: writes a run's page. It takes no lock, so the run may still be going."""

from pathlib import Path

from megarl.errors import UserError
from megarl.runtime.durable import replace_text
from megarl.tracking.report.page import render_page


def write_report(run_dir: str | Path, output: str | Path | None = None) -> Path:
    """Returns the path of the page, which is `report.html` in the run folder unless `output` is given."""
    folder = Path(run_dir).expanduser()
    path = Path(output).expanduser() if output else folder / "report.html"
    # The suffix also keeps a slip from replacing one of the run's records.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"Cannot write the report to {path}. Give --output a file name that ends in .html.")
    try:
        page = render_page(folder)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Give the folder of a started run."
        ) from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, page)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Choose another file with --output."
        ) from None
    return path
