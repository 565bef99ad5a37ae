# Python and a few programs in /tools, changed to run from /.orchestrator in any image, whatever C library that has.
sh -eu install.sh patchelf=patchelf
at=/.orchestrator
mkdir -p /tools/bin /tools/libexec /tools/lib /tools/share/git-core/templates
cd /tools
python=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
tar -C "$(dirname "$stdlib")" -ch --exclude=test --exclude=site-packages --exclude='config-*' --exclude=idlelib \
    --exclude='_tkinter*' --exclude=sitecustomize.py --exclude=EXTERNALLY-MANAGED "$(basename "$stdlib")" | tar -C lib -x
cp "$python" libexec/python3
for program in awk bash cat chmod chown cp env find git ln mkdir mv pgrep ps rm tar uname; do
    cp "$(command -v $program)" bin/
done

# Wheels count on these, and one of the image's would not fit our C library.
always="libpthread.so.0 libdl.so.2 librt.so.1 libutil.so.1 libgcc_s.so.1"
for name in $always libstdc++.so.6 libz.so.1 libresolv.so.2; do
    cp "$(ldconfig -p | awk -v name=$name '$1 == name {print $NF; exit}')" lib/
done
ldd "$python" bin/* lib/*.so* lib/python*/lib-dynload/*.so | awk '$2 == "=>" && $3 ~ /^\// {print $3}' | sort -u |
    xargs cp -n -t lib
loader=$(patchelf --print-interpreter "$python")
# Root in a container could otherwise have a library of its own loaded into our programs.
LC_ALL=C sed "s#/etc/ld\\.so\\.preload#$at/nil#g" "$loader" >"lib/${loader##*/}"
chmod 755 "lib/${loader##*/}"
# Our Python then trusts the gateway with no variable, which the task's own programs would inherit.
LC_ALL=C sed -i "s#/usr/lib/ssl/cert\\.pem#$at/ca.pem#" lib/libcrypto.so*
ln -s files/ca.pem ca.pem
for program in libexec/python3 bin/*; do
    patchelf --set-interpreter "$at/lib/${loader##*/}" "$program"
    # Unlike a RUNPATH, this comes before the image's LD_LIBRARY_PATH, and holds for all that the program loads.
    patchelf --force-rpath --set-rpath $at/lib "$program"
done
for name in $always; do patchelf --add-needed "$name" libexec/python3; done
# Under this name, `pkill python` passes it by.
ln libexec/python3 libexec/init
ln -s bash bin/sh
# For the end of a PATH: what a task's set-up and check are run with, and what a server needs besides.
mkdir shell server
for program in bash env sh; do ln -s ../bin/$program shell/; done
for program in awk git pgrep ps sh uname; do ln -s ../bin/$program server/; done
