# Installs a lock file from wheels alone, and fails if that leaves anything to do. Argument: the lock file.
python=/opt/venv/bin/python
pip_install="$python -m pip install --no-cache-dir --no-input --disable-pip-version-check --no-compile"

with_uv() (
    # uv reads none of pip's settings. With one that is not handed on below, it might ask the wrong index.
    known='index-url|extra-index-url|trusted-host|cert|proxy|timeout'
    $python -m pip config list >/run/build/pip-settings &
    # On the same file system, uv moves what it has unpacked without a copy.
    tools=$(mktemp -d -p /opt/venv) || exit
    export TMPDIR=$tools
    trap 'rm -rf "$tools" /opt/venv/.lock' EXIT
    $pip_install -q --no-deps --only-binary :all: --target "$tools" uv==0.14.0 2>/dev/null || exit
    wait $! && ! grep -qvE "^:env:\.($known)=" /run/build/pip-settings || exit
    [ -z "${PIP_INDEX_URL-}" ] || export UV_INDEX_URL="$PIP_INDEX_URL"
    [ -z "${PIP_EXTRA_INDEX_URL-}" ] || export UV_EXTRA_INDEX_URL="$(echo $PIP_EXTRA_INDEX_URL)"
    [ -z "${PIP_TRUSTED_HOST-}" ] || export UV_INSECURE_HOST="$(echo $PIP_TRUSTED_HOST)"
    [ -z "${PIP_TIMEOUT-}" ] || export UV_HTTP_TIMEOUT="${PIP_TIMEOUT%.*}"
    [ -z "${PIP_CERT-}" ] || export SSL_CERT_FILE="$PIP_CERT"
    [ -z "${PIP_PROXY-}" ] || export http_proxy="$PIP_PROXY" https_proxy="$PIP_PROXY"
    # That strategy is pip's: every index is asked.
    "$tools/bin/uv" pip install --no-config --no-cache --no-progress --python $python \
        --index-strategy unsafe-best-match --no-deps --only-binary :all: -r "$1"
)

# An address may hold `?` or `*`.
set -f
with_uv "$1" || $pip_install --no-deps --only-binary :all: -r "$1"
# pip has the last word on whether the file is met.
$pip_install -q --no-index -r "$1"
