"""A real PostgreSQL server on loopback, for the length of the tests."""

import glob
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


class PostgresServer:
    password = "pg-secret-7"

    def __init__(self, durable=False):
        self._fsync = "on" if durable else "off"

    def __enter__(self):
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        initdb = debian[-1] if debian else shutil.which("initdb")
        if initdb is None:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("PostgreSQL is not installed: initdb is not on PATH")
        self._bin = Path(initdb).resolve().parent
        self._folder = tempfile.mkdtemp(prefix="brain-pg-")
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._numbers = itertools.count()
        self._run("initdb", "--username=brain", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", "data", *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "-m", "fast")

    def new_database(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        import psycopg

        url = f"postgresql://brain:{self.password}@127.0.0.1:{self._port}/postgres"
        schema = f"test{next(self._numbers)}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)
