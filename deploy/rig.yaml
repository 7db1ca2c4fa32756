# A rig's settings; docs/configuration.md lists them all. As it is, it runs the simulated rig.
visible: simulated  # such as /dev/crossband/mast-visible, or an rtsp:// URL
thermal: simulated  # such as /dev/crossband/mast-thermal
# calibration: mast-calibration.yaml
# device: cuda  # fails without a GPU, where the default would use the CPU

# Each further rig on one computer needs ports of its own.
publish: tcp://127.0.0.1:5757
metrics: 127.0.0.1:9757
