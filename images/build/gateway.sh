# The program that holds the keys, and h11. Both come from the controller's own installation.
python3 -c 'import sys; sys.exit(sys.version_info < (3, 10) and "the base of the gateway needs Python 3.10 or later")'
mkdir -p /opt/gateway
cp -r gateway h11 /opt/gateway
python3 -m compileall -q /opt/gateway
chmod -R a+rX /opt/gateway
