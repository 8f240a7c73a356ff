"""A real Valkey and a real PostgreSQL, which a test may kill and start again."""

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
        wait_for(self._accepts, what="Valkey to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    close = kill

    def _accepts(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Postgres:
    def __init__(self):
        binaries = Path(program("initdb")).resolve().parent
        self._directory = Path(tempfile.mkdtemp(prefix="extproc-test-"))
        self._options = {"cwd": self._directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self._directory, "nobody")
            self._options["user"] = "nobody"
        initdb = [binaries / "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, **self._options)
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

    def new_database(self):
        """The URL of an empty database."""
        self._databases += 1
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE test{self._databases}")
        return self._url(f"test{self._databases}")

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

    def _url(self, database):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def _accepts(self):
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
