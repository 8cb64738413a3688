"""The console in a real browser."""

import contextlib

from playwright.async_api import async_playwright, expect

from tests.support.proxies import program

_PATIENCE_MS = 30_000
expect.set_options(timeout=_PATIENCE_MS)


@contextlib.asynccontextmanager
async def browser_page(**options):
    """Fails if a script threw, broke the page's policy or opened an alert, or if anything left loopback."""
    problems = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "http://localhost:", "blob:")):
            problems.append(request.url)

    executable = program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable)
        context = await browser.new_context(**options)
        context.set_default_timeout(_PATIENCE_MS)
        context.on("weberror", lambda failure: problems.append(failure.error))
        context.on("dialog", problems.append)
        context.on("console", on_console)
        context.on("request", on_request)
        try:
            yield await context.new_page()
        finally:
            await browser.close()
    assert problems == []
