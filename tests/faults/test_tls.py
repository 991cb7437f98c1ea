"""TLS to both servers, as docs/availability.md describes it."""

import os

import pytest

from faults import topologies
from faults.counting import LOG, assert_each_once, enqueue
from pgsluice import Producer, QueueUnavailable
from support import Stack, free_port


@pytest.fixture(scope="module")
def certificate():
    with topologies.certificate() as files:
        yield files


def tls_options(port, certificate):
    crt, key = map(str, certificate)
    files = ("--tls-cert-file", crt, "--tls-key-file", key, "--tls-ca-cert-file", crt)
    return ("--port", "0", "--tls-port", str(port), *files)


def require_tls(postgres, certificate):
    data = postgres.home / "data"
    for path in certificate:  # PostgreSQL looks for these names in its own folder.
        (data / path.name).write_bytes(path.read_bytes())
        (data / path.name).chmod(0o600)
        os.chown(data / path.name, data.stat().st_uid, -1)
    (data / "pg_hba.conf").write_text("local all all trust\nhostssl all all 127.0.0.1/32 trust\n")
    postgres.settings["ssl"] = "on"
    postgres.stop()
    postgres.start()


def test_both_servers_take_only_tls(certificate):
    port, (crt, key) = free_port(), certificate
    with topologies.own_postgres() as postgres:
        require_tls(postgres, certificate)
        with Stack(postgres, LOG, redis_options=tls_options(port, certificate)) as stack:
            url = f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={crt}&ssl_certfile={crt}&ssl_keyfile={key}"
            database_url = f"{stack.database_url}?sslmode=verify-full&sslrootcert={crt}"
            stack.env.update(PGSLUICE_QUEUE_URL=url, PGSLUICE_DATABASE_URL=database_url)
            enqueue(stack.producer(url), range(100))
            stack.drain()
            assert_each_once(stack, range(100))


def test_sentinel_with_tls_and_passwords(certificate, postgres):
    port, (crt, key) = free_port(), certificate
    options = (*tls_options(port, certificate), "--user", "app", "on", ">data-password", "~*", "+@all")
    with (
        Stack(postgres, LOG, redis_options=options) as stack,
        topologies.secured_sentinel(port, certificate, "sentinel-password") as sentinel_port,
    ):
        url = stack.env["PGSLUICE_QUEUE_URL"] = (
            f"rediss+sentinel://app:data-password@127.0.0.1:{sentinel_port}/{topologies.SENTINEL_SERVICE}"
            f"?sentinel_password=sentinel-password&ssl_ca_certs={crt}&ssl_certfile={crt}&ssl_keyfile={key}"
        )
        enqueue(stack.producer(url), range(100))
        stack.drain()
        assert_each_once(stack, range(100))


def test_a_producer_checks_the_certificate_and_the_host_name(certificate):
    port, (crt, _) = free_port(), certificate
    with topologies.redis_node(*tls_options(port, certificate), "--tls-auth-clients", "no"):
        with Producer(f"rediss://127.0.0.1:{port}?ssl_ca_certs={crt}") as producer:
            producer.insert("log", {"n": 1})
        for url in (f"rediss://127.0.0.1:{port}", f"rediss://localhost:{port}?ssl_ca_certs={crt}"):
            with Producer(url, timeout=0) as producer, pytest.raises(QueueUnavailable, match="certificate"):
                producer.insert("log", {"n": 1})
