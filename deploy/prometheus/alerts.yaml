# They expect the scrape job to be named crossband. Darkness and a shutter's pause raise nothing.
groups:
  - name: crossband
    rules:
      - alert: CrossbandDown
        expr: up{job="crossband"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer."

      - alert: CrossbandRestarting
        expr: changes(crossband_process_start_time_seconds[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting: read its log."

      - alert: CrossbandCameraDisconnected
        expr: crossband_camera_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.camera }} camera of {{ $labels.rig }} sends nothing."

      - alert: CrossbandCameraUnreliable
        expr: increase(crossband_camera_reconnects_total[15m]) >= 5
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.camera }} camera of {{ $labels.rig }} keeps dropping out."

      - alert: CrossbandCorruptFrames
        expr: >
          rate(crossband_frames_dropped_total{reason="corrupt"}[5m])
          / ignoring (reason) rate(crossband_frames_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the {{ $labels.camera }} frames of {{ $labels.rig }} are corrupt."

      # A share of the time, so that a fault that comes and goes is caught too.
      - alert: CrossbandNotPairing
        expr: avg_over_time(crossband_state{state=~"stalled|frozen|out_of_sync|wrong_size"}[2m]) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.rig }} has no pairs to match: {{ $labels.state }}."

      - alert: CrossbandMisaligned
        expr: avg_over_time(crossband_state{state=~"drifted|uncalibrated"}[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rig }} is {{ $labels.state }}: calibrate it."

      - alert: CrossbandRecalibrated
        expr: increase(crossband_recalibrations_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.rig }} moved and was aligned anew: check its mount and its file."

      - alert: CrossbandNoMatches
        expr: avg_over_time(crossband_state{state="no_matches"}[5m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cameras of {{ $labels.rig }} see nothing in common: check the lenses."

      - alert: CrossbandOverloaded
        expr: >
          rate(crossband_frames_dropped_total{camera="thermal", reason="overload"}[5m])
          > ignoring (camera, reason) rate(crossband_pairs_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rig }} drops more pairs than it matches, for lack of processor time."

      - alert: CrossbandSlow
        expr: histogram_quantile(0.99, rate(crossband_latency_seconds_bucket[5m])) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the matches of {{ $labels.rig }} take more than 200 ms."
