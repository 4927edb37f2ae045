"""Opens a page in a real, headless Chromium, which `make browser` installs."""

import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 800}
both_widths = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
phone_and_slowly_desktop = pytest.mark.parametrize(
    "screen", [pytest.param(DESKTOP, marks=pytest.mark.slow), PHONE], ids=["desktop", "phone"]
)


@pytest.fixture(scope="module")
def tab():
    """One tab, as each costs a second. It ends with the module, and Playwright's event loop too."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=_executable(playwright), args=FLAGS) as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(120_000)  # only a failing test waits, unless the machine is busy
        yield page


@pytest.fixture
def open_page(tab):
    """A context manager that yields a Playwright page which shows the file `path`.

    The test fails if the page logs an error, opens a dialog, or asks for a file not in `may_load`.
    """

    @contextmanager
    def open_page(path, may_load=(), screen=DESKTOP):
        address = path.resolve().as_uri()
        allowed = {address, *(file.resolve().as_uri() for file in may_load)}
        faults = []

        def block_other_files(route):
            if route.request.url in allowed:
                route.continue_()
            else:
                faults.append(f"asked for {route.request.url}")
                route.abort()

        def note_error(line):
            is_expected = "ERR_FILE_NOT_FOUND" in line.text and line.location["url"] in allowed
            if line.type == "error" and not is_expected:
                faults.append(line.text)

        listeners = {
            "pageerror": lambda error: faults.append(str(error)),
            "console": note_error,
            "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        }
        with ExitStack() as stack:
            for event, listener in listeners.items():
                tab.on(event, listener)
                stack.callback(tab.remove_listener, event, listener)
            tab.route("**/*", block_other_files)
            stack.callback(tab.unroute_all)
            stack.callback(tab.goto, "about:blank")
            tab.set_viewport_size(screen)
            tab.goto(address)
            yield tab
        assert not faults, faults

    return open_page


def _executable(playwright):
    names = ("chromium", "chromium-browser", "google-chrome")
    for executable in (*map(shutil.which, names), playwright.chromium.executable_path):
        if executable and Path(executable).exists():
            return executable
    pytest.fail("The tests of the pages need Chromium. Run `make browser`.")


def settle(page):
    """Wait until the page has drawn its pictures, which it does once their size is known."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def assert_legible(page, within="body"):
    """Assert that all visible text is 11 pixels high or more, and within the screen's width."""
    settle(page)
    faults = page.locator(within).evaluate(
        """root => {
          const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), faults = [];
          const range = new Range();
          while (texts.nextNode()) {
            const node = texts.currentNode, holder = node.parentElement;
            range.selectNode(node);
            const {left, right, width} = range.getBoundingClientRect();
            if (!width || !node.data.trim() || !holder.checkVisibility()) continue;
            const size = parseFloat(getComputedStyle(holder).fontSize) * (holder.getCTM?.().a ?? 1);
            if (size < 11 || left < 0 || right > innerWidth) faults.push([node.data, size, right]);
          }
          return faults;
        }"""
    )
    assert not faults
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def assert_focus_in_view(page):
    """Assert that something has the focus, and that it is on the screen with nothing over it."""
    fault = page.evaluate(
        """() => {
          const focused = document.activeElement;
          if (focused === document.body) return "nothing has the focus";
          const {left, top, width, height} = focused.getClientRects()[0];
          const isSeen = (y) => focused.contains(document.elementFromPoint(left + width / 2, y));
          return isSeen(top + 2) && isSeen(top + height - 2) ? "" : focused.outerHTML.slice(0, 200);
        }"""
    )
    assert not fault
