"""The Pods that are watched: running replicas of many Deployments, about 5 KB each as JSON."""

import hashlib
import uuid

REPLICAS = 20


def _digest(seed, length):
    return hashlib.sha256(seed.encode()).hexdigest()[:length]


def name(index):
    return f"pod-{index:07}"


def variables(index, revision=0):
    """What differs between Pods. Each value has a fixed length, so it can replace another in protobuf.

    Identical copies would compress far better than a real cluster's Pods, and so flatter a gzipped list.
    """
    app = index // REPLICAS
    return {
        "name": name(index),
        "revision": f"revision-{revision:07}",
        "container": _digest(f"container {index}", 64),
        "volume": f"kube-api-access-{_digest(f'volume {index}', 5)}",
        "node": f"node-{_digest(f'node {index % 300}', 8)}",
        "address": f"10.{100 + index // 22500 % 150}.{100 + index // 150 % 150}.{100 + index % 150}",
        "app": f"app-{_digest(f'app {app}', 8)}",
        "hash": _digest(f"hash {app}", 10),
        "owner": str(uuid.UUID(_digest(f"owner {app}", 32))),
        "image": _digest(f"image {app}", 64),
    }


def change(revision):
    """A merge patch that keeps the Pod's size."""
    return {"metadata": {"annotations": {"example.com/revision": variables(0, revision)["revision"]}}}


def pod(values):
    app = values["app"]
    container = {
        "name": "main",
        "image": f"example.com/{app}:1.4.2",
        "ports": [{"name": "http", "containerPort": 8080}],
        "env": [{"name": "SERVICE_NAME", "value": app}, {"name": "LOG_LEVEL", "value": "info"}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "volumeMounts": [{"name": values["volume"], "mountPath": "/var/run/secrets/api", "readOnly": True}],
    }
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-{values['hash']}"}
    token = {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": values["name"],
            "labels": {"app": app, "pod-template-hash": values["hash"], "instance": values["name"]},
            "annotations": {"example.com/revision": values["revision"]},
            "ownerReferences": [owner | {"uid": values["owner"], "controller": True}],
        },
        "spec": {
            "serviceAccountName": "default",
            "containers": [container],
            "volumes": [{"name": values["volume"], "projected": {"sources": [token]}}],
            "nodeSelector": {"kubernetes.io/hostname": values["node"]},
        },
    }


def status(values):
    """What a kubelet would report, as a merge patch."""
    started = "2025-01-01T00:00:00Z"
    container = {
        "name": "main",
        "ready": True,
        "restartCount": 0,
        "state": {"running": {"startedAt": started}},
        "image": f"example.com/{values['app']}:1.4.2",
        "imageID": f"example.com/{values['app']}@sha256:{values['image']}",
        "containerID": f"containerd://{values['container']}",
    }
    return {
        "status": {
            "phase": "Running",
            "podIP": values["address"],
            "startTime": started,
            "containerStatuses": [container],
            "conditions": [
                {"type": condition, "status": "True", "lastTransitionTime": started}
                for condition in ("Initialized", "Ready", "ContainersReady", "PodScheduled")
            ],
        }
    }
