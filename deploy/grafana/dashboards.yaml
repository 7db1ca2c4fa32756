apiVersion: 1
providers:
  - name: crossband
    type: file
    options:
      path: /etc/crossband
