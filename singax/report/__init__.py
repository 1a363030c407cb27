"""``singax report``: one HTML page about one run or several, with no script and no other file."""

from singax.report.page import notebook_html, write_report

__all__ = ["notebook_html", "write_report"]
