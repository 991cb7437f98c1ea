"""Groups of real servers on loopback: replicas, Sentinel, Cluster, TLS and PgBouncer."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import redis

from pgsluice_ops.servers import PrivatePostgres, PrivateRedis, postgres_program
from pgsluice_ops.servers.programs import redis_program
from support import eventually, free_port, require_program

SENTINEL_SERVICE = "writes"
# Redis otherwise waits 5 s for more replicas before it feeds the first.
PROMPT_SYNC = ("--repl-diskless-sync-delay", "0")
# Failure detection that is quick, yet not set off by a busy test machine.
DOWN_AFTER_MILLISECONDS = 1000


@contextmanager
def own_postgres(**settings):
    """A server for a test that stops or reconfigures it. Its commits survive its own crash."""
    settings = {"fsync": "off", **settings}
    with _folder() as folder, PrivatePostgres(folder, port=free_port(), settings=settings) as server:
        yield server


@contextmanager
def postgres_copy(primary, *backup_options):
    """A base backup of `primary`, as a server that is not yet started."""
    with _folder() as folder:
        copy = PrivatePostgres(folder, port=free_port(), settings=primary.settings)
        data = copy.home / "data"
        backup = [postgres_program("pg_basebackup"), "-d", primary.url, "-D", data, "--checkpoint=fast", "-N"]
        subprocess.run([*backup, *backup_options], check=True)
        owner = (primary.home / "data").stat()
        for path in (data, *data.rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
        try:
            yield copy
        finally:
            copy.crash()


@contextmanager
def synchronous_standby(primary):
    """A streaming standby. It has all the earlier commits of `primary`, whose later commits wait for it."""
    with postgres_copy(primary, "--write-recovery-conf") as standby:
        standby.start()
        with psycopg.connect(primary.url, autocommit=True) as connection:

            def holds(condition, *values):
                return connection.execute(f"select from pg_stat_replication where {condition}", values).rowcount

            connection.execute("alter system set synchronous_standby_names = '*'")
            connection.execute("select pg_reload_conf()")
            eventually(lambda: holds("sync_state = 'sync'"), "the standby is synchronous")
            connection.execute("checkpoint")  # Commits wait only once the checkpointer has read the setting.
            [position] = connection.execute("select pg_current_wal_flush_lsn()::text").fetchone()
            eventually(lambda: holds("flush_lsn >= %s::pg_lsn", position), "the standby catches up")
        yield standby


def promote(standby):
    with psycopg.connect(standby.url, autocommit=True) as connection:
        assert connection.execute("select pg_promote()").fetchone() == (True,)


@contextmanager
def redis_node(*options):
    with _folder() as folder:
        node = PrivateRedis(folder, port=free_port(), options=(*PROMPT_SYNC, *options)).start()
        try:
            with redis.Redis(unix_socket_path=str(node.socket), retry=None) as node.client:
                yield node
        finally:
            node.crash()


@contextmanager
def redis_replica(primary, *options):
    primary.client.config_set("repl-diskless-sync-delay", 0)
    with redis_node("--replicaof", "127.0.0.1", str(primary.port), *options) as replica:
        wait_for_replica(primary, replica)
        yield replica


def wait_for_replica(primary, replica):
    """Until it has all that the primary had, and keeps it on disk."""
    offset = primary.client.info("replication")["master_repl_offset"]

    def has_caught_up():
        with suppress(redis.BusyLoadingError):
            info = replica.client.info()
            is_linked = info.get("master_link_status") == "up" and info["slave_repl_offset"] >= offset
            return is_linked and not _is_rewriting(info)

    eventually(has_caught_up, "the replica catches up")


def wait_for_promotion(replica):
    eventually(lambda: is_primary(replica), "the replica is promoted")


def is_primary(node):
    return _role(node) == "master"


def _role(node):
    with suppress(redis.ConnectionError):  # A promotion disconnects clients.
        return node.client.info("replication")["role"]


def wait_for_rewrite(node):
    eventually(lambda: not _is_rewriting(node.client.info()), "Redis has rewritten its append-only file")


def _is_rewriting(info):
    return info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]


@contextmanager
def secured_sentinel(primary_port, certificate, password):
    """One Sentinel that takes only TLS, and asks for a password. Yields its port."""
    port, (crt, key) = free_port(), certificate
    settings = f"""
        port 0
        tls-port {port}
        tls-cert-file {crt}
        tls-key-file {key}
        tls-ca-cert-file {crt}
        tls-replication yes
        requirepass {password}
    """
    with _sentinel(port, primary_port, settings):
        yield port


@contextmanager
def sentinel(primary, replicas=1):
    """One Sentinel, its own quorum, which knows the primary's replicas. Yields its port."""
    port = free_port()
    with _sentinel(port, primary.port, f"port {port}"), redis.Redis("127.0.0.1", port, retry=None) as client:
        eventually(
            lambda: sum(r["master-link-status"] == "ok" for r in client.sentinel_slaves(SENTINEL_SERVICE)) == replicas,
            "the Sentinel knows the replica",
        )
        yield port


def sentinel_url(port):
    return f"redis+sentinel://127.0.0.1:{port}/{SENTINEL_SERVICE}"


def ask_for_failover(sentinel_port):
    with redis.Redis("127.0.0.1", sentinel_port, retry=None) as client:
        client.execute_command("sentinel", "failover", SENTINEL_SERVICE)


@contextmanager
def _sentinel(port, primary_port, settings):
    with _folder() as folder:
        (folder / "sentinel.conf").write_text(f"""
            bind 127.0.0.1
            {settings}
            sentinel monitor {SENTINEL_SERVICE} 127.0.0.1 {primary_port} 1
            sentinel down-after-milliseconds {SENTINEL_SERVICE} {DOWN_AFTER_MILLISECONDS}
            sentinel failover-timeout {SENTINEL_SERVICE} 5000
        """)
        with _listening(port, [redis_program(), "sentinel.conf", "--sentinel"], cwd=folder):
            yield


@contextmanager
def cluster(slot):
    """Three primaries and a replica of the first, which serves `slot`. Yields them in that order."""
    with ExitStack() as nodes:
        buses = [free_port() for _ in range(4)]
        options = ("--cluster-enabled", "yes", "--cluster-node-timeout", str(DOWN_AFTER_MILLISECONDS))
        members = [nodes.enter_context(redis_node(*options, "--cluster-port", str(bus))) for bus in buses]
        owner, *_, replica = members
        ranges = [(slot, slot), (0, slot - 1), (slot + 1, 16383)]
        for epoch, (node, slots) in enumerate(zip(members, ranges, strict=False), 1):
            node.client.execute_command("cluster", "set-config-epoch", epoch)
            node.client.execute_command("cluster", "addslotsrange", *slots)
        for node in members:
            for other, bus in zip(members, buses, strict=True):
                node.client.execute_command("cluster", "meet", "127.0.0.1", other.port, bus)
        owner_id = node_id(owner)
        eventually(lambda: owner_id in _cluster(replica, "nodes"), "the nodes meet")
        _cluster(replica, "replicate", owner_id)
        wait_for_replica(owner, replica)
        eventually(lambda: all(map(_knows_the_cluster, members)), "the cluster forms")
        yield members


def node_id(node):
    return _cluster(node, "myid")


def _knows_the_cluster(node):
    return "cluster_state:ok" in _cluster(node, "info") and "slave" in _cluster(node, "nodes")


def _cluster(node, *words):
    return node.client.execute_command("cluster", *words).decode()


@contextmanager
def certificate():
    """A self-signed certificate for 127.0.0.1. Yields its path and its key's."""
    with _folder() as folder:
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=127.0.0.1"
        files = "-addext subjectAltName=IP:127.0.0.1 -out server.crt -keyout server.key"
        command = [require_program("openssl"), *request.split(), *files.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        yield folder / "server.crt", folder / "server.key"


@contextmanager
def pgbouncer(postgres, pool_size=20):
    """PgBouncer in transaction mode. Yields its port."""
    port = free_port()
    with _folder() as folder:
        folder.chmod(0o755)
        # Round robin gives a client another server connection at nearly every transaction, and the
        # reset wipes the last one, so that reliance on session state shows at once.
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            "server_round_robin = 1\nserver_reset_query_always = 1\n"
        )
        user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        with _listening(port, [require_program("pgbouncer"), "-q", "pgbouncer.ini"], cwd=folder, user=user):
            yield port


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="pgsluice-") as folder:
        yield Path(folder)


@contextmanager
def _listening(port, command, **options):
    def answers():
        assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            eventually(answers, f"{command[0]} listens")
            yield
        finally:
            process.kill()


SLOW_LOADING = ("--key-load-delay", "300", "--loading-process-events-interval-bytes", "1024")
"""Redis then takes 0.3 ms for each command in its append-only file, and answers clients meanwhile."""
