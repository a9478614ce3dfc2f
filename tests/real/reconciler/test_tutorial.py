"""Follows docs/tutorial.md in an empty folder. It leaves out installing, and building the image."""

import os
import re
import sys
from pathlib import Path

import yaml

from tests.support.manual import ROOT, blocks
from tests.support.objects import manifest
from tests.support.process import Process
from tests.support.service import LISTEN, Probes
from tests.support.waiting import wait_for

PAGE = ROOT / "docs" / "tutorial.md"


def test_the_tutorial_works_as_written(api, cluster, python, control_plane_programs, tmp_path):
    for text in (*blocks(PAGE, "python"), *blocks(PAGE, "yaml")):
        (tmp_path / re.match(r"# (\S+)\n", text)[1]).write_text(text)
    path = (Path(sys.executable).parent, control_plane_programs["kubectl"].parent, os.environ["PATH"])
    env = {"PATH": os.pathsep.join(map(str, path)), "KUBECONFIG": cluster.kubeconfig}

    def shell(script):
        with Process(["sh", "-ec", script], env=env, cwd=tmp_path) as process:
            assert process.wait(90) == 0, process
            return process.output

    _, define, test, run, try_out, deploy = blocks(PAGE, "sh")
    shell(define)
    api.adopt(yaml.safe_load((tmp_path / "crd.yaml").read_text()), manifest("v1", "Namespace", None, "sites"))
    site = manifest("example.com/v1", "Website", "sites", "shop")
    child = manifest("apps/v1", "Deployment", "sites", "shop")
    assert "3 passed" in shell(test)
    with Process(["sh", "-c", f"exec {run}"], env=env, cwd=tmp_path) as operator:
        assert "there is no ConfigMap shop-pages" in shell(try_out)
        assert operator.stop() == 0

    shell(re.sub("^docker .*", "", deploy, flags=re.MULTILINE))
    account, *_, deployment = yaml.safe_load_all((tmp_path / "operator.yaml").read_text())
    api.adopt(child, deployment, service := manifest("v1", "Service", "sites", "shop"))
    (container,) = api.get(deployment)["spec"]["template"]["spec"]["containers"]
    api.delete(service)
    api.set_status(child, replicas=1, readyReplicas=1, availableReplicas=1)
    env["KUBECONFIG"] = api.kubeconfig({"token": api.create_token(account)})
    arguments = [LISTEN if word.startswith("--listen") else word for word in container["args"]]
    pod = python(*container["command"][1:], *arguments, env=env, cwd=tmp_path)
    Probes(pod).wait_for(container["readinessProbe"]["httpGet"]["path"], 200)
    wait_for(lambda: api.get(site)["status"]["conditions"][0]["status"] == "True", lambda: pod)
    assert api.exists(service)
    assert pod.stop() == 0
    assert [line for line in pod.stderr if '"level": "info"' not in line] == []
