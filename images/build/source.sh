# Fills a volume with an image's repo and its history.
[ ! -e /volume/whole ] || exit 0
cd /volume
rm -rf opt repo
mkdir opt
cp -a /opt/source opt/
cp -a /repo repo
chmod -R a+rX .
touch whole
