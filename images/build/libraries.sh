# Fills a volume with an image's virtual environment, and a small one that reads its packages. A server in a task's
# image gets a copy of the latter, in which it can install others.
[ ! -e /volume/whole ] || exit 0
at=/.orchestrator
site=$(/opt/venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd /volume
rm -rf original site-packages venv
cp -a /opt/venv original
ln -s "original/${site#/opt/venv/}" site-packages
own=venv/${site#/opt/venv/}
mkdir -p "$own" venv/bin
cp -a site-packages/_sandbox_startup.* "$own"
# The gateway's authority is added to it.
[ ! -d site-packages/certifi ] || cp -a site-packages/certifi "$own"
echo "import site; site.addsitedir('$at/dependencies/site-packages')" >"$own/_dependencies.pth"
printf 'home = %s\ninclude-system-site-packages = false\n' $at/libexec >venv/pyvenv.cfg
ln -s $at/libexec/python3 venv/bin/python
# Nothing is installed in the small one itself.
[ ! -f /opt/venv/installed ] || { head -z -n 1 /opt/venv/installed && tail -z -n 1 /opt/venv/installed; } >venv/installed
chmod a+rX .
chmod -R a+rX venv
touch whole
