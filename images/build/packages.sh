# Adds Debian packages on top of the dependencies, if they could not have changed those. Arguments: the packages.
[ -f /opt/venv/only-wheels ]
sh -eu install.sh "$@"
# A Node among the packages replaces the one that dependencies.sh has linked.
! command -v node >/dev/null || [ ! -L /opt/venv/bin/node ] || rm /opt/venv/bin/node
