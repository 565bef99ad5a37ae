# Checks a commit out at /repo, from the packs in /opt/source/objects. Arguments: commit, branch, name, e-mail address.
# /opt/source/git is the pattern for the git folder that a sandbox keeps in its data root.
fresh=/opt/source/git
if [ ! -d $fresh ]; then
    git init -q --template= --bare $fresh
    echo /opt/source/objects >$fresh/objects/info/alternates
    [ ! -f /opt/source/shallow ] || cp /opt/source/shallow $fresh/
    install -d -m 777 /repo
fi
# Some drivers take a file for unchanged if it has the size of the one below, and was written in the same second.
while [ -d /repo/.git ] && [ "$(stat -c %Y /repo/.git)" = "$(date +%s)" ]; do sleep 0.05; done
export GIT_DIR=$fresh GIT_WORK_TREE=/repo
cd /repo
git config core.bare false
git config user.name "$3"
git config user.email "$4"
git config gc.auto 0
# Inodes, owners and change times differ in every container; sizes and modification times do not.
git config core.checkStat minimal
git config core.trustCtime false
before=$(git rev-parse -q --verify HEAD || git hash-object -t tree /dev/null)
git symbolic-ref HEAD "refs/heads/$2"
git -c core.logAllRefUpdates=false update-ref HEAD "$1"

umask 000
started=$(date +%s)
# From here on no file is looked at that the image below already has.
git read-tree --reset -u "$before" HEAD
changed=/run/build/changed
git diff-tree -r -z --name-only --diff-filter=d "$before" HEAD -- >$changed
# git re-reads, at every status, each file that is as young as the index.
xargs -0r touch -h -d "@$((started - 2))" -- <$changed
git update-index --info-only -z --stdin <$changed
mkdir -p $fresh/info
echo __pycache__/ >$fresh/info/exclude
grep -z '\.py$' $changed | xargs -0r -n 100 -P "$(nproc)" python3 -I -m compileall -qq -f -- || true
chmod -R go-w $fresh
# The mount point of the git directory.
mkdir -p .git
touch .git
