"""A cluster whose etcd is put back to an earlier copy of its data."""

import shutil
from contextlib import closing

from tests.support.api import Api
from tests.support.streams import watching
from watcher.testing import LocalCluster
from watcher.testing.api_server import ApiServer
from watcher.testing.etcd import Etcd
from watcher.testing.process_group import ProcessGroup


def test_repair_follows_a_restore_from_a_backup(control_plane_programs, tmp_path):
    with ProcessGroup("restore-") as group:
        etcd, data = Etcd(control_plane_programs["etcd"], group), group.directory / "etcd"
        etcd.start()
        server = ApiServer(control_plane_programs["kube-apiserver"], group, etcd.url, [])
        server.start()
        with LocalCluster(server, etcd.url) as cluster, closing(Api(cluster)) as api:
            namespace = api.create_namespace()
            with watching(cluster, namespace=namespace) as watch:
                same, changed, gone = (
                    api.create_configmap(namespace, n) for n in ("same", "changed", "gone")
                )
                before = watch.expect("created same", "created changed", "created gone")
                shutil.copytree(data, tmp_path / "backup")

                # The server writes a little as it starts, and must still be behind the watcher then.
                filler = api.create_configmap("default", "filler")
                for n in range(50):
                    api.label(filler, n=str(n))
                api.label(changed, n="1")
                api.delete(gone)
                new = api.create_configmap(namespace, "new")
                before += watch.expect("modified changed", "deleted gone", "created new")

                server.stop()
                etcd._server.kill()
                shutil.rmtree(data)
                shutil.move(tmp_path / "backup", data)
                etcd.start()
                server.start()

                after = watch.expect("deleted new", "modified changed", "created gone", origin="relist")
                assert [event.obj for event in after] == [new, changed, gone]
                assert len({event.id for event in before + after}) == 9
                api.delete(same)
                watch.expect("deleted same")
