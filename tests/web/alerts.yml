# For `promtool test rules`.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: A takeover is no alarm, and nor does it restart one; a standby alone is.
    interval: 1m
    input_series:
      - {series: 'up{job="isn",instance="a"}', values: 1x3 0x20}
      - {series: 'up{job="isn",instance="b"}', values: 1x24}
      - {series: 'isn_leader{job="isn",instance="a"}', values: 1x3 stale}
      - {series: 'isn_leader{job="isn",instance="b"}', values: 0x3 1x7 0x12}
      - series: 'isn_link_out_of_service{instance="a",port="l:5",peer="s:1",state="silent"}'
        values: _x2 1x1 stale
      - series: 'isn_link_out_of_service{instance="b",port="l:5",peer="s:1",state="down"}'
        values: _x4 1x7
      - series: 'isn_link_out_of_service{instance="b",port="l:6",peer="s:2",state="drained"}'
        values: 1x11
    alert_rule_test:
      - {eval_time: 10m, alertname: ISNNoLeader, exp_alerts: []}
      - eval_time: 14m
        alertname: ISNNoLeader
        exp_alerts:
          - exp_labels: {job: isn, severity: critical}
            exp_annotations:
              summary: No ISN controller leads.
              description: Switches forward on their last rules, but nothing is planned or repaired.
      - {eval_time: 3m, alertname: ISNLinkOutOfService, exp_alerts: []}
      - eval_time: 4m
        alertname: ISNLinkOutOfService
        exp_alerts:
          - exp_labels: {port: "l:5", peer: "s:1", severity: warning}
            exp_annotations:
              summary: The link l:5 - s:1 is out of service.
              description: "`isn links` says why."
  - name: Falling back and missing routes are alarms only where ISN is meant to act.
    interval: 1m
    input_series:
      - {series: 'isn_flows{fabric="on",state="fallen_back",mechanism="ecmp"}', values: 25x12}
      - {series: 'isn_flows{fabric="on",state="confirmed",mechanism="pin"}', values: 75x12}
      - {series: 'isn_disabled{fabric="on"}', values: 0x12}
      - {series: 'isn_observing{fabric="on"}', values: 0x12}
      - {series: 'isn_switch_forwarding{fabric="on",switch="l1"}', values: 0x12}
      - {series: 'isn_switch_forwarding{fabric="on",switch="l2"}', values: 1x12}
      - {series: 'isn_flows{fabric="off",state="fallen_back",mechanism="ecmp"}', values: 9x12}
      - {series: 'isn_disabled{fabric="off"}', values: 1x12}
      - {series: 'isn_observing{fabric="off"}', values: 1x12}
      - {series: 'isn_switch_forwarding{fabric="off",switch="l1"}', values: 0x12}
    alert_rule_test:
      - eval_time: 11m
        alertname: ISNFlowsFallingBack
        exp_alerts:
          - exp_labels: {fabric: "on", severity: warning}
            exp_annotations:
              summary: 25% of flows have fallen back to ECMP.
              description: "`isn flows` gives each one's reason."
      - eval_time: 3m
        alertname: ISNSwitchNotForwarding
        exp_alerts:
          - exp_labels: {fabric: "on", switch: l1, severity: critical}
            exp_annotations: {summary: "l1 is not connected, or has not taken its routes."}
  - name: A silent router and a link with errors are named, and their healthy neighbours are not.
    interval: 1m
    input_series:
      - {series: 'isn_router_answering{instance="a",switch="l1"}', values: 0x10}
      - {series: 'isn_router_answering{instance="a",switch="l2"}', values: 1x10}
      - {series: 'isn_link_errors_per_second{instance="a",port="l:5",peer="s:1"}', values: 3x10}
      - {series: 'isn_link_errors_per_second{instance="a",port="l:6",peer="s:2"}', values: 0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: ISNRouterSilent
        exp_alerts:
          - exp_labels: {switch: l1, severity: warning}
            exp_annotations: {summary: "l1 does not answer SNMP, so its links are unknown."}
      - eval_time: 8m
        alertname: ISNLinkErrors
        exp_alerts:
          - exp_labels: {port: "l:5", peer: "s:1", severity: warning}
            exp_annotations: {summary: "The link l:5 - s:1 damages packets."}
