"""What a release stored opens in every later one, and moves from SQLite to PostgreSQL."""

from contextlib import closing
from pathlib import Path

import pytest

from extproc.store.migrations import REVISION
from testkit.pods import Pod
from testkit.product import Sidecar, pool
from testkit.stores import Store, command, finish, sdk

DUMPS = Path(__file__).parents[2] / "data/formats"
each_revision = pytest.mark.parametrize("revision", range(1, REVISION + 1))


def restore(store, revision):
    with closing(store.connect()) as connection:
        if store.url:
            connection.execute((DUMPS / f"{revision}-postgres.sql").read_text())
        else:
            connection.executescript((DUMPS / f"{revision}-sqlite.sql").read_text())


def check_content(run, store, revision):
    pod = run(Pod())
    sidecar = run(Sidecar({"pools": [pool(pod)]}, *store.flags))
    client = sdk(sidecar.api_address)
    batches = {batch.metadata["name"]: batch for batch in client.batches.list()}
    _, [result], [error] = finish(client, batches["ended"])
    assert (result["custom_id"], error["line"]) == ("a", 2)
    assert client.files.content(batches["ended"].input_file_id).text.endswith("}\n7\n")
    _, output, _ = finish(client, batches["half done"])
    assert [line["custom_id"] for line in output] == ["quick", "slow"] and len(pod.received) == 1
    [row] = sidecar.admin.get("/usage?start_time=4000000000").json()["data"]
    assert (row["requests"], row["input_tokens"], row["cost"]) == (3, 15, "0.000027")
    if revision >= 2:
        projects = sdk(sidecar.admin_address).admin.organization.projects
        [project] = projects.list()
        assert (project.name, project.models, project.labels) == ("search", ["m"], {"unit": "7"})
        assert projects.spend_limit.retrieve(project.id).threshold_amount == 1250
        live, revoked = projects.api_keys.list(project.id, status="all")
        assert (live.expires_at, live.limits) == (4_000_000_000, [{"requests": 9, "per": "day"}])
        assert live.last_used_at and revoked.deleted_at


@each_revision
def test_stored_format_opens_and_its_unfinished_batch_resumes(run, new_store, revision):
    store = new_store()
    restore(store, revision)
    check_content(run, store, revision)


@each_revision
def test_command_moves_a_store_into_postgres_once(run, postgres, tmp_path, revision):
    source, target = Store(directory=tmp_path), Store(url=postgres.new_database())
    restore(source, revision)
    assert "4 files and 2 batches" in command("store", "move", *source.flags, *target.flags).stdout
    again = command("store", "move", *source.flags, *target.flags)
    assert again.returncode == 1 and "already in that database" in again.stderr
    check_content(run, target, revision)
