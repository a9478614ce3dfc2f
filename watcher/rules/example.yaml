# Starter rules. Try them with `watcher rules test FILE`, and run them with
# `watcher run FILE --journal rules.db`.
#
# Without `to`, a rule prints to standard output. To send it elsewhere, name a
# destination here, and add `to: [oncall]` to the rule.
#
# destinations:
#   oncall: {slack: {env: SLACK_URL}}
#   ops: {webhook: "http://127.0.0.1:8888/", signing_secret: {file: /run/secrets/hook}}
#   pager: {alertmanager: "http://127.0.0.1:9093"}
rules:
  # A container that loops can be ready between its crashes, which must not resolve the alert.
  - name: crash-loop
    kind: Pod
    when: >-
      object.status.?phase.orValue('') in ['Pending', 'Running'] &&
      (object.status.?initContainerStatuses.orValue([]) + object.status.?containerStatuses.orValue([]))
      .exists(c, c.?state.?waiting.?reason.orValue('') == 'CrashLoopBackOff' ||
      (!c.ready && c.restartCount >= 3 && c.?state.?terminated.?exitCode.orValue(1) != 0))
    for: 2m
    keep_firing_for: 10m
    message: "Pod ${object.metadata.namespace}/${object.metadata.name} keeps crashing"
    resolved: "Pod ${object.metadata.namespace}/${object.metadata.name} is no longer crashing"

  - name: pod-pending
    kind: Pod
    when: object.status.?phase.orValue('') == 'Pending'
    for: 15m
    message: "Pod ${object.metadata.namespace}/${object.metadata.name} has been pending for 15 minutes"
    resolved: "Pod ${object.metadata.namespace}/${object.metadata.name} is no longer pending"

  - name: job-failed
    kind: Job
    when: object.status.?conditions.orValue([]).exists(c, c.type == 'Failed' && c.status == 'True')
    message: >-
      Job ${object.metadata.namespace}/${object.metadata.name} has failed:
      ${object.status.conditions.filter(c, c.type == 'Failed')[0].?reason.orValue('no reason given')}

  - name: deployment-unavailable
    kind: Deployment
    when: >-
      object.spec.?replicas.orValue(1) > 0 &&
      (object.status.?availableReplicas.orValue(0) == 0 ||
      object.status.?conditions.orValue([]).exists(c, c.type == 'Available' && c.status == 'False'))
    for: 5m
    message: >-
      Deployment ${object.metadata.namespace}/${object.metadata.name} has
      ${object.status.?availableReplicas.orValue(0)} of ${object.spec.?replicas.orValue(1)} replicas available
    resolved: "Deployment ${object.metadata.namespace}/${object.metadata.name} is no longer unavailable"

  - name: node-not-ready
    kind: Node
    when: "!object.status.?conditions.orValue([]).exists(c, c.type == 'Ready' && c.status == 'True')"
    for: 5m
    message: "Node ${object.metadata.name} is not ready"
    resolved: "Node ${object.metadata.name} is ready again, or gone"

  # A repeat only raises the Event's count, so each warning is reported once.
  - name: warning-event
    kind: Event
    field_selector: type=Warning
    events: [created]
    message: >-
      ${object.involvedObject.?kind.orValue('')}
      ${object.metadata.namespace}/${object.involvedObject.?name.orValue('')}:
      ${object.?reason.orValue('')}: ${object.?message.orValue('')}
