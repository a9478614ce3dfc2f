"""What the demo does, and what must come of it."""

from tests.demo.shell import Shell
from tests.support.waiting import wait_for
from watcher.journal.admin.admin import Admin
from watcher.journal.admin.defaults import default_journals, state_directory

PODS = """\
from watcher import Watcher

class Pods(Watcher):
    kind = "Pod"

    def handle_event(self, event_type, pod, state):
        print(event_type, pod["metadata"]["name"])
"""
RULES = """\
rules:
  - name: pod-failed
    kind: Pod
    when: object.status.phase == 'Failed'
    message: ${object.metadata.name} has failed
"""


def survive_a_kill(shell: Shell, journal: bool) -> None:
    command = f"watcher run pods.py{'' if journal else ' --journal :memory: --existing'}"
    shell.show("heading", "1. Watch Pods")
    shell.show("note", "This watcher prints each change. A journal keeps track of what it has seen.")
    shell.write("pods.py", PODS)
    logger = shell.start(command)
    logger.wait_until_it_says("watching")
    for name in ("web", "db"):
        shell.run(f"kubectl run {name} --image=nginx")
        logger.expect(f"created {name}")
    if journal:
        _wait_until_all_is_done()

    shell.show("heading", "2. Kill the watcher, and change things while it is down")
    shell.show("command", "$ kill -9 $!")
    logger.kill()
    shell.run("kubectl label pod web tier=front")
    shell.run("kubectl delete pod db")
    shell.run("kubectl run api --image=nginx")

    shell.show("heading", "3. Start it again")
    shell.show("note", "A plain watch loop would list the Pods afresh, and never learn that db was deleted.")
    logger = shell.start(command)
    logger.expect("modified web", "modified db", "deleted db", "created api")
    logger.stop()
    shell.show("note", "The server marks a Pod for deletion before it removes it, so db was modified first.")
    shell.show("verdict", "OK: exactly the missed changes arrived, in order.")


def _wait_until_all_is_done() -> None:
    """Delivery is at least once: an event that is printed but not yet marked done would come again."""
    (journal,) = default_journals(state_directory())
    with Admin(journal.path) as admin:
        wait_for(lambda: [summary.pending for summary in admin.summaries()] == [0])


def fire_a_rule(shell: Shell) -> None:
    shell.show("heading", "4. Alert with a rule, and no Python")
    shell.show("note", "This rule prints its alert. It could also go to Slack, a webhook or Alertmanager.")
    shell.write("rules.yaml", RULES)
    rules = shell.start("watcher run rules.yaml")
    rules.wait_until_it_says("watching")
    shell.run("""kubectl patch pod web --subresource=status -p '{"status":{"phase":"Failed"}}'""")
    rules.expect("FIRING   pod-failed: web has failed")
    rules.stop()
    shell.show("verdict", "OK: the rule fired once, for the Pod that failed.")


def call_a_function(shell: Shell) -> None:
    shell.show("heading", "5. Call a function from a trigger")
    shell.show("note", "`watcher echo` plays the function, and prints each call that it gets.")
    function = shell.start("watcher echo --port 0")
    shell.run("watcher install")
    url = function.wait_until_it_says("listening on").split()[-1]
    controller = shell.start(f"watcher serve --router {url}")
    shell.run("watcher watch create --name jobs --type job --function notify")
    controller.wait_until_it_says("watching")
    shell.run("kubectl create job backup --image=busybox")
    function.expect("POST /fission-function/notify  ADDED  Job default/backup")
    controller.stop()
    function.stop()
    shell.show("verdict", "OK: the function was called once, with the new Job.")
