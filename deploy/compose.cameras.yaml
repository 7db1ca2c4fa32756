# Add it to compose.yaml with a further -f, for USB cameras. With `devices`, a camera that was
# plugged in again would stay lost, so the container sees /dev and may open its video nodes.
services:
  crossband:
    volumes: ["/dev:/dev"]
    device_cgroup_rules: ["c 81:* rw"]
    group_add: ["${VIDEO_GID:-44}"]
