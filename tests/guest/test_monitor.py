"""Random file operations, each batch of which the change feed must report and a reset must undo."""

import os
import random

import pytest

from pytest_sandbox.filesystem.signature import wait_for_timestamp_tick
from pytest_sandbox.filesystem.walk import walk_tree
from pytest_sandbox.guest.monitor.feed import ChangeFeed
from pytest_sandbox.guest.monitor.restore import BackupStore, TreeCheckpoint
from pytest_sandbox.kernel import inotify
from tests.guest.random_tree import apply_random_operations, read_tree

pytestmark = pytest.mark.sandbox(provider="host")


@pytest.mark.parametrize("mode", ["inotify", "overflow", "polling"])
def test_reset_undoes_random_operations(tmp_path, mode):
    root = str(tmp_path / "tree")
    os.mkdir(root)
    generator = random.Random(7)
    apply_random_operations(root, generator, 80)
    expected = read_tree(root)
    backup = BackupStore()
    backup.add_files(statuses := dict(walk_tree(root)))
    checkpoint = TreeCheckpoint(root, statuses, backup)
    instance = None if mode == "polling" else inotify.create_instance()
    feed = ChangeFeed(root, instance)

    def read_changes():
        events = set(inotify.read_events(instance)) if instance else set()
        return feed.process_events({(inotify.OVERFLOW, "")} if mode == "overflow" else events)

    try:
        for _ in range(40):
            paths = set()
            for _ in range(generator.randint(1, 2)):
                if mode != "inotify":
                    wait_for_timestamp_tick(str(tmp_path))
                apply_random_operations(root, generator, generator.randint(1, 6))
                paths |= read_changes()
            checkpoint.restore_paths(paths, ())
            read_changes()
            assert read_tree(root) == expected
    finally:
        backup.close()
        if instance:
            os.close(instance)
