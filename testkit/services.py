"""A real Valkey, PostgreSQL and PgBouncer, which a test may kill and start again."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from extproc.local.children import free_address
from testkit.programs import program
from testkit.waiting import wait_for


class Valkey:
    def __init__(self, *options, password="test-password"):
        self.port = int(free_address().split(":")[1])
        self.url = f"redis://:{password}@127.0.0.1:{self.port}/0"
        self._command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--requirepass", password, *options]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(lambda: _accepts(self.port), what="Valkey to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    close = kill


def _private_directory():
    """A folder, and the options that run a program in it. PostgreSQL and PgBouncer refuse to run as root."""
    directory = Path(tempfile.mkdtemp(prefix="extproc-test-"))
    options = {"cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    if os.geteuid() == 0:
        shutil.chown(directory, "nobody")
        options["user"] = "nobody"
    return directory, options


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """With `standby_of`, it streams that server's changes, and does not make it wait for them."""

    def __init__(self, standby_of=None):
        binaries = Path(program("initdb")).resolve().parent
        self._directory, self._options = _private_directory()
        if standby_of:
            create = ["pg_basebackup", "-d", standby_of.url("postgres"), "-R", "--checkpoint=fast"]
        else:
            create = ["initdb", "-U", "test", "-A", "trust", "-E", "UTF8"]
        subprocess.run(
            [binaries / create[0], *create[1:], "-D", "data", "--no-sync"], check=True, **self._options
        )
        self.port = int(free_address().split(":")[1])
        self._command = [
            binaries / "postgres",
            "-D",
            "data",
            "-p",
            str(self.port),
            "-h",
            "127.0.0.1",
            "-k",
            "",
        ]
        self._databases = 0
        self.start()

    def start(self):
        self.process = subprocess.Popen([*self._command, "-c", "fsync=off"], **self._options)
        wait_for(self._accepts, what="PostgreSQL to start")

    def new_database(self, directory=None):
        """The URL of an empty database. Its tables are in `directory`, if one is given."""
        self._databases += 1
        name = f"test{self._databases}"
        if directory:
            directory.mkdir()
            os.chown(directory, self._directory.stat().st_uid, -1)
            self.execute(f"CREATE TABLESPACE {name} LOCATION '{directory}'")
        self.execute(f"CREATE DATABASE {name} TABLESPACE {name if directory else 'pg_default'}")
        return self.url(name)

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def serve_tls(self, key_and_certificate):
        pair = self._directory / "data/server.key"
        pair.touch(0o600)
        pair.write_bytes(key_and_certificate)
        os.chown(pair, self._directory.stat().st_uid, -1)
        self.execute("ALTER SYSTEM SET ssl_cert_file = 'server.key'")
        self.execute("ALTER SYSTEM SET ssl = on")
        self.kill()
        self.start()

    def kill(self):
        """As in a crash: connections break, and the next start recovers from the log."""
        if self.process.poll() is None:
            backends = psutil.Process(self.process.pid).children()
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
            psutil.wait_procs(backends, timeout=10)

    def close(self):
        self.kill()
        shutil.rmtree(self._directory)

    def url(self, database):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def _accepts(self):
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


class PgBouncer:
    """In transaction mode, before the database at `url`. Transactions take turns on two sessions."""

    def __init__(self, url):
        command = [program("pgbouncer"), "pgbouncer.ini"]
        target = psycopg.conninfo.conninfo_to_dict(url)
        port = int(free_address().split(":")[1])
        self.url = f"postgresql://test@127.0.0.1:{port}/pooled"
        self._directory, options = _private_directory()
        settings = [
            "[databases]",
            "pooled = host={host} port={port} dbname={dbname} user={user}".format_map(target),
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            "default_pool_size = 2",
            "server_round_robin = 1",
            "server_login_retry = 1",
        ]
        (self._directory / "pgbouncer.ini").write_text("\n".join(settings) + "\n")
        self.process = subprocess.Popen(command, **options)
        wait_for(lambda: _accepts(port), what="PgBouncer to start")

    def close(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self._directory)
