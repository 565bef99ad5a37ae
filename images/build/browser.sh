# Debian's Chromium, also under the paths at which the project's Playwright, if any, looks for its own download.
sh -eu install.sh chromium-headless-shell fonts-liberation
export PLAYWRIGHT_BROWSERS_PATH=/opt/browsers
install -d -m 777 $PLAYWRIGHT_BROWSERS_PATH
python=/opt/venv/bin/python
$python -c 'import playwright' 2>/dev/null || exit 0

umask 000
$python - <<'END'
import pathlib
import re

from playwright.sync_api import Error, sync_playwright


def link(path):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).symlink_to("/usr/bin/chromium-headless-shell")


with sync_playwright() as playwright:
    link(playwright.chromium.executable_path)
    # Only its error names the path of the headless program.
    try:
        playwright.chromium.launch().close()
    except Error as error:
        if not (missing := re.search(r"Executable doesn't exist at (\S+)", str(error))):
            raise
        link(missing[1])
        playwright.chromium.launch().close()
END
