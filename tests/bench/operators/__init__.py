"""One operator, written for watcher and for kopf.

Each Website has a finalizer, a Deployment that follows a ConfigMap and whose drift is undone, and a Ready
condition that follows the Deployment.
"""

GROUP = "bench.example.com"


def deployment_for(name, spec, settings):
    env = [{"name": key, "value": value} for key, value in settings.items()]
    pod = {"containers": [{"name": "web", "image": spec["image"], "env": env}]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "labels": {"site": name}},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": {"site": name}},
            "template": {"metadata": {"labels": {"site": name}}, "spec": pod},
        },
    }


def is_available(deployment):
    return deployment.get("status", {}).get("availableReplicas", 0) > 0
