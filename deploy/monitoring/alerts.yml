# Only a leader reports on switches, links and flows. Dropping `instance` keeps an alert the same
# across a takeover.
groups:
  - name: isn
    rules:
      - alert: ISNNoLeader
        expr: count without (instance) (up{job="isn"}) unless max without (instance) (isn_leader) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No ISN controller leads.
          description: Switches forward on their last rules, but nothing is planned or repaired.
      - alert: ISNControllerDown
        expr: up{job="isn"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The controller at {{ $labels.instance }} does not answer."
      - alert: ISNStoreFailing
        expr: isn_store_failing == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The controller at {{ $labels.instance }} cannot store its state."
          description: Orders fail, and a restart could move flows.
      - alert: ISNControllerBusy
        expr: sum without (kind) (rate(isn_step_duration_seconds_sum[5m])) > 0.4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The controller spends {{ $value | humanizePercentage }} of its time deciding."
          description: New flows and repairs wait for it.
      - alert: ISNSwitchNotForwarding
        expr: max without (instance) (isn_switch_forwarding) == 0 and ignoring (switch) max without (instance) (isn_observing) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.switch }} is not connected, or has not taken its routes."
      - alert: ISNRouterSilent
        expr: max without (instance) (isn_router_answering) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.switch }} does not answer SNMP, so its links are unknown."
      - alert: ISNLinkErrors
        expr: max without (instance) (avg_over_time(isn_link_errors_per_second[5m])) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link {{ $labels.port }} - {{ $labels.peer }} damages packets."
      - alert: ISNLinkOutOfService
        # By any cause but a drain, so that a link that goes from one to another still counts.
        expr: max without (instance, state) (isn_link_out_of_service{state!="drained"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link {{ $labels.port }} - {{ $labels.peer }} is out of service."
          description: "`isn links` says why."
      - alert: ISNLinksFlapping
        expr: sum without (instance, event) (increase(isn_events_total{event="link_state"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Links keep leaving service and returning.
          description: The log's link_state events name them.
      - alert: ISNPortMiswired
        expr: max without (instance) (isn_port_miswired)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.port }} does not lead to {{ $labels.peer }}, as the topology says."
      - alert: ISNFlowsFallingBack
        expr: >
          sum without (instance, state, mechanism) (isn_flows{state="fallen_back"})
          / sum without (instance, state, mechanism) (isn_flows) > 0.1
          and max without (instance) (isn_disabled) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of flows have fallen back to ECMP."
          description: "`isn flows` gives each one's reason."
      - alert: ISNDisabled
        expr: max without (instance) (isn_disabled) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: ISN has been disabled for all jobs for an hour.
