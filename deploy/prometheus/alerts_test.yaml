# promtool test rules alerts_test.yaml
# Each alert has a rig that must raise it, beside one that comes close and must not.
rule_files: [alerts.yaml]

tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="crossband", instance="bad"}', values: 1x8 0x52}
      - {series: 'up{job="crossband", instance="blip"}', values: 1x58 0x1}
      - {series: 'crossband_process_start_time_seconds{instance="bad"}', values: 0+1x60}
      - {series: 'crossband_process_start_time_seconds{instance="once"}', values: 0x30 9x30}
    alert_rule_test:
      - eval_time: 15m
        alertname: CrossbandDown
        exp_alerts:
          - exp_labels: {severity: critical, job: crossband, instance: bad}
            exp_annotations: {summary: The daemon at bad does not answer.}
      - eval_time: 15m
        alertname: CrossbandRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The daemon at bad keeps restarting: read its log."}

  - interval: 15s
    input_series:
      - {series: 'crossband_camera_connected{rig="bad", camera="thermal"}', values: 1x50 0x10}
      - {series: 'crossband_camera_connected{rig="blip", camera="thermal"}', values: 1x58 0x1}
      - {series: 'crossband_camera_reconnects_total{rig="bad", camera="thermal"}', values: 0+0.2x60}
      - {series: 'crossband_camera_reconnects_total{rig="blip", camera="thermal"}', values: 0x30 2x30}
      - {series: 'crossband_frames_total{rig="bad", camera="thermal"}', values: 0+450x60}
      - {series: 'crossband_frames_total{rig="blip", camera="thermal"}', values: 0+450x60}
      - series: 'crossband_frames_dropped_total{rig="bad", camera="thermal", reason="corrupt"}'
        values: 0+45x60
      - series: 'crossband_frames_dropped_total{rig="blip", camera="thermal", reason="corrupt"}'
        values: 0+9x60
      - series: 'crossband_frames_dropped_total{rig="blip", camera="thermal", reason="unpaired"}'
        values: 0+300x60
    alert_rule_test:
      - eval_time: 15m
        alertname: CrossbandCameraDisconnected
        exp_alerts:
          - exp_labels: {severity: critical, rig: bad, camera: thermal}
            exp_annotations: {summary: The thermal camera of bad sends nothing.}
      - eval_time: 15m
        alertname: CrossbandCameraUnreliable
        exp_alerts:
          - exp_labels: {severity: warning, rig: bad, camera: thermal}
            exp_annotations: {summary: The thermal camera of bad keeps dropping out.}
      - eval_time: 15m
        alertname: CrossbandCorruptFrames
        exp_alerts:
          - exp_labels: {severity: warning, rig: bad, camera: thermal}
            exp_annotations: {summary: Over 5% of the thermal frames of bad are corrupt.}

  - interval: 15s
    input_series:
      - {series: 'crossband_state{rig="bad", state="frozen"}', values: 0x40 1x20}
      - {series: 'crossband_state{rig="shutter", state="frozen"}', values: 0x55 1 0x2 1}
      - {series: 'crossband_state{rig="night", state="dark"}', values: 1x60}
      - {series: 'crossband_state{rig="loose", state="drifted"}', values: 1x60}
      - {series: 'crossband_state{rig="bumped", state="drifted"}', values: 0x50 1x1 0x8}
      - {series: 'crossband_recalibrations_total{rig="bumped"}', values: 0x52 1x8}
      - {series: 'crossband_recalibrations_total{rig="long-ago"}', values: 3x60}
      - {series: 'crossband_state{rig="covered", state="no_matches"}', values: 1x60}
      - {series: 'crossband_state{rig="wall", state="no_matches"}', values: 0x50 1x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: CrossbandNotPairing
        exp_alerts:
          - exp_labels: {severity: critical, rig: bad, state: frozen}
            exp_annotations: {summary: "bad has no pairs to match: frozen."}
      - eval_time: 15m
        alertname: CrossbandMisaligned
        exp_alerts:
          - exp_labels: {severity: warning, rig: loose, state: drifted}
            exp_annotations: {summary: "loose is drifted: calibrate it."}
      - eval_time: 15m
        alertname: CrossbandRecalibrated
        exp_alerts:
          - exp_labels: {severity: info, rig: bumped}
            exp_annotations:
              summary: "bumped moved and was aligned anew: check its mount and its file."
      - eval_time: 15m
        alertname: CrossbandNoMatches
        exp_alerts:
          - exp_labels: {severity: warning, rig: covered, state: no_matches}
            exp_annotations:
              summary: "The cameras of covered see nothing in common: check the lenses."

  - interval: 15s
    input_series:
      - {series: 'crossband_pairs_total{rig="bad"}', values: 0+150x60}
      - {series: 'crossband_pairs_total{rig="busy"}', values: 0+350x60}
      - series: 'crossband_frames_dropped_total{rig="bad", camera="thermal", reason="overload"}'
        values: 0+300x60
      - series: 'crossband_frames_dropped_total{rig="busy", camera="thermal", reason="overload"}'
        values: 0+100x60
      - {series: 'crossband_latency_seconds_bucket{rig="bad", le="0.2"}', values: 0+95x60}
      - {series: 'crossband_latency_seconds_bucket{rig="bad", le="0.5"}', values: 0+100x60}
      - {series: 'crossband_latency_seconds_bucket{rig="bad", le="+Inf"}', values: 0+100x60}
      - {series: 'crossband_latency_seconds_bucket{rig="busy", le="0.2"}', values: 0+995x60}
      - {series: 'crossband_latency_seconds_bucket{rig="busy", le="0.5"}', values: 0+1000x60}
      - {series: 'crossband_latency_seconds_bucket{rig="busy", le="+Inf"}', values: 0+1000x60}
    alert_rule_test:
      - eval_time: 15m
        alertname: CrossbandOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, rig: bad}
            exp_annotations:
              summary: bad drops more pairs than it matches, for lack of processor time.
      - eval_time: 15m
        alertname: CrossbandSlow
        exp_alerts:
          - exp_labels: {severity: warning, rig: bad}
            exp_annotations: {summary: Over 1% of the matches of bad take more than 200 ms.}
