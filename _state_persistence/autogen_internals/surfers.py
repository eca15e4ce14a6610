"""What a FileSurfer and a MultimodalWebSurfer keep outside their state."""

import os
from typing import Any

from autogen_core.models import LLMMessage

# The titles of the pages that a FileSurfer's browser shows in place of a file.
_ERROR_TITLES = ("FileNotFoundError", "UnsupportedFormatException", "FileConversionException.")


def chat_history_of(surfer: Any) -> list[LLMMessage]:
    """Return the surfer's own list of its messages."""
    history: list[LLMMessage] = surfer._chat_history
    return history


def browser_of(file_surfer: Any) -> object:
    return file_surfer._browser


async def save_open_page(browser: Any) -> dict[str, Any]:
    """Return which page is open. Its path is relative to base_path, since that folder can move."""
    path = browser.path
    if browser._base_path is not None and browser._validate_path(path):
        path = os.path.relpath(path, browser._base_path)
    return {
        "path": path,
        "shows_an_error": _shows_an_error(browser),
        "page": browser.viewport_current_page,
        "search": [browser._find_on_page_query, browser._find_on_page_last_result],
    }


async def load_open_page(browser: Any, state: dict[str, Any]) -> None:
    """Open the saved page or, if it no longer opens, the page at which the browser started."""
    path = os.path.join(browser._base_path or "", state["path"])
    if _opens(browser, path, state.get("shows_an_error", False)):
        browser.viewport_current_page = min(state["page"], len(browser.viewport_pages) - 1)
        browser._find_on_page_query, browser._find_on_page_last_result = state["search"]
    else:
        start_page, _time = browser.history[0]
        browser.set_path(start_page)


def _opens(browser: Any, path: str, showed_an_error: bool) -> bool:
    """Open the path, and return whether that worked as well as it did before the save."""
    try:
        browser.set_path(path)  # This reads the file again, and refuses a path outside base_path.
    except Exception:
        return False
    return showed_an_error or not _shows_an_error(browser)


def _shows_an_error(browser: Any) -> bool:
    return browser.page_title in _ERROR_TITLES
