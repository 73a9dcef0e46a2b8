"""Recognizes a test that lacked the host's X display.

Xlib reads its variables in C, where nothing observes it. So the evidence is the client's error.
"""

import re

import pytest

#: Matches the error messages of Xlib, Tk, Qt, GTK, GLFW and browsers.
_DISPLAY_ERROR = re.compile(
    r"\$DISPLAY\b|\bDISPLAY (environment )?variable|\bX(11)? server\b"
    r"|(?i:(open|connect to) ?(the |X |X11 )?display\b)"
)


def has_display_error(report: pytest.TestReport | pytest.CollectReport) -> bool:
    """Return True if the text of a failure or a conditional skip has an X client's error."""
    if report.when == "setup" and "skip" in report.keywords:
        return False
    return bool(_DISPLAY_ERROR.search(f"{report.longrepr}\n{report.capstderr}"))
