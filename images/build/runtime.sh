# Fills the volume that every environment has at /.orchestrator: the tools, process 1, and places for further mounts.
python3 -c 'import sys; sys.exit(sys.version_info < (3, 10) and "the base image needs Python 3.10 or later")'
[ ! -e /volume/whole ] || exit 0
cp -a /tools/. /volume
library=$(echo /volume/lib/python3*)
cp -r init watch.py "$library"
python3 -m compileall -q "$library/init" "$library/watch.py"
cd /volume
mkdir -p dependencies files source state sockets
chmod -R a+rX .
touch whole
