"""The checkpoint file: an SQLite database of JSON records, whose arrays are stored by checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from upix.checkpoint.codec import Record, build_instance, decode, encode
from upix.errors import CheckpointError

FORMAT_VERSION = 2
OTHER_MODEL = "is from another model or other data"
_APPLICATION_ID = int.from_bytes(b"UPIX")
# `contents` holds JSON texts and .npy arrays by SHA-256, and `uses` counts the references to them.
_SCHEMA = (
    "TABLE records (kind TEXT, key TEXT, version TEXT, content TEXT, PRIMARY KEY (kind, key))",
    "TABLE contents (name TEXT, part INTEGER, bytes BLOB, PRIMARY KEY (name, part))",
    "TABLE uses (kind TEXT, key TEXT, name TEXT, PRIMARY KEY (kind, key, name))",
    "INDEX uses_by_name ON uses (name)",
)
_UPSERT = (
    "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (kind, key) "
    "DO UPDATE SET version = excluded.version, content = excluded.content"
)
# SQLite refuses a value of more than 10^9 bytes.
_PART_BYTES = 2**28


class Database:
    """Opening changes nothing in the file, and locks it until `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        with self.report_errors("cannot be opened"), contextlib.ExitStack() as undo:
            # An absolute path, so that no name has a special meaning to SQLite.
            self.connection = sqlite3.connect(
                os.path.abspath(path), timeout=2, isolation_level=None
            )
            undo.callback(self.close)
            # An exclusive lock also lets the write-ahead log work on a network file system.
            self._query("PRAGMA locking_mode = EXCLUSIVE")
            with self.transaction():
                is_empty = not self._query("SELECT 1 FROM sqlite_master")
                #: Zero for an empty file.
                self.version = 0 if is_empty else self._query("PRAGMA user_version")[0]
            if not is_empty and self._query("PRAGMA application_id") != [_APPLICATION_ID]:
                raise self.make_error("is a database that UPIX did not write")
            if self.version > FORMAT_VERSION:
                raise self.make_error(
                    f"has format {self.version}, and this UPIX reads up to {FORMAT_VERSION}"
                )
            undo.pop_all()

    def close(self) -> None:
        self.connection.close()

    @contextlib.contextmanager
    def rewrite(self) -> Iterator[None]:
        """Replace the whole file, atomically, with the records that are written within."""
        with self.report_errors("cannot be written"), self.transaction():
            for table in self._query("SELECT name FROM sqlite_master WHERE type = 'table'"):
                self._query(f'DROP TABLE "{table}"')
            self._query(f"PRAGMA application_id = {_APPLICATION_ID}")
            self._query(f"PRAGMA user_version = {FORMAT_VERSION}")
            for statement in _SCHEMA:
                self._query(f"CREATE {statement}")
            yield
        self.version = FORMAT_VERSION
        with contextlib.suppress(sqlite3.OperationalError):
            self._query("VACUUM")
            # With a write-ahead log, a commit is atomic without waiting for the disk.
            self._query("PRAGMA journal_mode = WAL")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._query("PRAGMA synchronous = NORMAL")
        with self.connection:
            self._query("BEGIN IMMEDIATE")
            yield

    def list_keys(self, kind: str) -> list[tuple[int, ...]]:
        """In the order of their first writes."""
        keys = self._query("SELECT key FROM records WHERE kind = ? ORDER BY rowid", kind)
        return [tuple(json.loads(key)) for key in keys]

    def read(self, kind: str, key: tuple[int, ...], version: str = "") -> Any:
        """Raises `ValueError` if the record is missing, damaged or of another `version`.

        Classes are imported only for a record with a version.
        """
        query = "SELECT content FROM records WHERE kind = ? AND key = ? AND version = ?"
        if not (names := self._query(query, kind, json.dumps(key), version)):
            raise ValueError(f"the {kind} record {key} is missing")
        data = json.loads(self.fetch_content(names[0]))
        return decode(data, self.fetch_content, build_instance if version else Record)

    def write(self, kind: str, key: tuple[int, ...], value: Any, version: str = "") -> None:
        """Replace a record, or with None delete it. Content that it alone used is deleted."""
        row, contents = (kind, json.dumps(key)), dict[str, bytes | None]()

        def collect(content: bytes) -> str:
            name = hashlib.sha256(content).hexdigest()
            is_stored = self._query("SELECT 1 FROM contents WHERE name = ?", name)
            contents[name] = None if is_stored else content
            return name

        if value is None:
            self._query("DELETE FROM records WHERE kind = ? AND key = ?", *row)
        else:
            self._query(
                _UPSERT, *row, version, collect(json.dumps(encode(value, collect)).encode())
            )
        for name, content in contents.items():
            view = memoryview(content or b"")
            for offset in range(0, len(view), _PART_BYTES):
                part = view[offset : offset + _PART_BYTES]
                self._query("INSERT INTO contents VALUES (?, ?, ?)", name, offset, part)
        previous = set(self._query("SELECT name FROM uses WHERE kind = ? AND key = ?", *row))
        for name in contents.keys() - previous:
            self._query("INSERT INTO uses VALUES (?, ?, ?)", *row, name)
        for name in previous - contents.keys():
            self._query("DELETE FROM uses WHERE kind = ? AND key = ? AND name = ?", *row, name)
            if not self._query("SELECT 1 FROM uses WHERE name = ? LIMIT 1", name):
                self._query("DELETE FROM contents WHERE name = ?", name)

    def fetch_content(self, name: str) -> bytes:
        query = "SELECT bytes FROM contents WHERE name = ? ORDER BY part"
        content = b"".join(self._query(query, name))
        if hashlib.sha256(content).hexdigest() != name:
            raise ValueError("a record does not match its checksum")
        return content

    @contextlib.contextmanager
    def report_errors(self, description: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            raise self.make_error(f"{description} ({error})") from error

    def make_error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self.path!r} {reason}. It is unchanged; to start a new run, give "
            "another path."
        )

    def _query(self, statement: str, *parameters: Any) -> list[Any]:
        """Execute a statement, and return the first column of its rows."""
        return [row[0] for row in self.connection.execute(statement, parameters)]
