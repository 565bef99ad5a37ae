#!/bin/sh
# Keeps the git directory of /repo in the data root, so that a commit is on the host's disk as soon as it is made.
#   enter   before the server starts: initialize that directory, or restore the work tree from it
#   save    record uncommitted edits, leaving the index and the work tree as they are
#   leave   copy the git directory back into the data root; only for a task's own image
# A second argument is the directory under which /data, /opt and /repo lie, as in a task's own image.
#
# Ouroboros refuses a .git that is a symbolic link. In a sandbox it is a bind mount of $store. A task's image has no
# such mount, so there `enter` moves the content of $store to .git.
set -eu
prefix=${2:-}
store=$prefix/data/.orchestrator/git
template=$prefix/opt/source/git
unsaved=refs/orchestrator/unsaved
cd "$prefix/repo"

case $1 in
enter)
    if [ -n "$prefix" ]; then
        [ ! -d $store ] || cp -a $store/. .git
        rm -rf $store
        ln -s "$prefix/repo/.git" $store
    fi
    is_new=
    # The marker outlives a kill in the middle of the copy.
    if [ -z "$(find .git -mindepth 1 -print -quit)" ] || [ -e .git/incomplete ]; then
        is_new=yes
        : >.git/incomplete
        cp -r $template/. .git
        rm .git/incomplete
    fi
    echo "$prefix/opt/source/objects" >.git/objects/info/alternates
    [ -z "$is_new" ] || exit 0
    # A kill may have left locks, and the stored index describes the files of a container that is gone.
    find .git -name '*.lock' -delete
    cp $template/index .git/index
    if [ "$(git rev-parse -q --verify $unsaved^ || true)" = "$(git rev-parse HEAD)" ]; then
        git read-tree --reset -u $unsaved
        git reset -q
    else
        git read-tree --reset -u HEAD
    fi
    ;;
save)
    if [ -z "$(git --no-optional-locks status --porcelain)" ]; then
        rm -f .git/$unsaved.lock
        git update-ref -d $unsaved
        exit
    fi
    export GIT_INDEX_FILE=/run/private/index.$$
    cp -p .git/index "$GIT_INDEX_FILE"
    git add -A
    git update-ref $unsaved "$(git commit-tree -p HEAD -m 'Uncommitted edits' "$(git write-tree)")"
    rm "$GIT_INDEX_FILE"
    ;;
leave)
    rm -rf $store
    cp -a .git $store
    echo /opt/source/objects >$store/objects/info/alternates
    ;;
esac
