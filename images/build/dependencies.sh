# A virtual environment that the server may change. Arguments: a requirements file under source/, if there is one; then
# `try-wheels` if it pins every version, or `only-wheels` to fail where wheels will not do.
umask 000
python3 -m venv /opt/venv
python=/opt/venv/bin/python
site=$($python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

if [ $# = 0 ] || { [ $# = 2 ] && (cd source && sh -eu ../wheels.sh "$1"); }; then
    # For packages.sh.
    touch /opt/venv/only-wheels
else
    [ "${2-}" != only-wheels ]
    (cd source && $python -m pip install --no-cache-dir --no-input --disable-pip-version-check --no-compile -r "$1")
fi
cp startup.py "$site/_sandbox_startup.py"
echo 'import _sandbox_startup' >"$site/_sandbox_startup.pth"

# Ouroboros tests each of its own commits with Node 20.11 or later, which Debian 12 lacks. Playwright's wheel has one.
if [ -x "$site/playwright/driver/node" ] && ! command -v node >/dev/null; then
    ln -s "../${site#/opt/venv/}/playwright/driver/node" /opt/venv/bin/node
fi

# A file that includes others does not tell by its own bytes whether pip has work to do.
if [ $# -gt 0 ] && [ "$(find source -type f | wc -l)" = 1 ]; then
    (cd source && $python -c 'import sys, _sandbox_startup as s; open(s.INSTALLED, "wb").write(s.state(sys.argv[1]))' "$1")
fi
# Bytecode gets the mode of its source.
chmod -R a+rwX /opt/venv
$python -m compileall -qq -j0 /opt/venv || true
