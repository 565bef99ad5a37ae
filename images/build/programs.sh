# Fills a volume with an image's /usr.
[ ! -e /volume/.whole ] || exit 0
find /volume -mindepth 1 -delete
cp -a /usr/. /volume
touch /volume/.whole
