#!/bin/sh
# Runs the tests on a later Debian suite's Python and servers, in a root of its own. It needs root and debootstrap.
# Usage: ops/test-on-debian.sh trixie|forky redis|valkey [pytest arguments]
# With no pytest arguments it runs every test, the long ones too. The root is kept for the next run.
set -eu
[ $# -ge 2 ] || { sed -n 's/^# Usage/usage/p' "$0" >&2; exit 2; }
suite=$1 queue_server=$2
shift 2
[ $# -gt 0 ] || set -- -m 'long or not long'
root=${PGSLUICE_TEST_ROOTS:-/var/tmp}/pgsluice-$suite-$queue_server
cd "$(dirname "$0")/.."

case $suite in
    trixie) extensions=postgresql-17-postgis-3,postgresql-17-pgvector ;;
    forky) extensions=postgresql-18-postgis-3,postgresql-18-pgvector,postgresql-18-timescaledb ;;
    *) echo "error: the suite is trixie or forky" >&2; exit 2 ;;
esac
packages=ca-certificates,python3-venv,make,git,procps,openssl,promtool,pgbouncer,postgresql,$queue_server-server,$extensions

if [ ! -e "$root/.bootstrapped" ]; then
    # Every suite is built by the same script, and an older debootstrap does not know the newer names.
    debootstrap --variant=minbase --include="$packages" "$suite" "$root" "" /usr/share/debootstrap/scripts/sid
    touch "$root/.bootstrapped"
fi
# Packages are fetched as this host would fetch them.
for file in /etc/hosts /etc/resolv.conf /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
    [ ! -e "$file" ] || cp --dereference "$file" "$root$file"
done
# The manual's procedures are run as written, and they call this.
[ "$queue_server" = redis ] || ln -sf "/usr/bin/$queue_server-cli" "$root/usr/local/bin/redis-cli"
rm -rf "$root/src"
mkdir "$root/src"
git ls-files -z --cached --others --exclude-standard | tar --create --null --files-from=- | tar --extract -C "$root/src"

inside='
    cd /src
    make VENV=/venv /venv/.installed-dev
    /venv/bin/python --version; /usr/lib/postgresql/*/bin/postgres --version; "$0" --version; pgbouncer --version
    exec /venv/bin/pytest --numprocesses=4 --dist=worksteal -ra "$@"'
# The mounts belong to this process alone, and vanish with it.
exec unshare --mount sh -ec '
    mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"
    exec chroot "$0" "$@"' "$root" /usr/bin/env LANG=C.UTF-8 TMPDIR=/tmp /bin/sh -ec "$inside" "$queue_server-server" "$@"
