# Five nodes on one machine. The host's CLI reaches them at 127.0.0.1:7400 to 7404, and HTTP is at
# 7480 to 7484. There is no secret, so the ports are published on loopback only.

x-node: &node
  image: kruh
  # A node that has left exits at once each time, and never joins again.
  restart: unless-stopped
  # A node that stops waits up to 30 s for the queries that read a snapshot there.
  stop_grace_period: 40s
  # An empty node joins the others, or founds the cluster with them if all five are empty.
  environment:
    KRUH_EXPECT: "5"
    KRUH_JOIN: node1:7400,node2:7400,node3:7400,node4:7400,node5:7400
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  healthcheck:
    # It answers once the node belongs to the cluster.
    test: [CMD, kruh, status, --timeout, 3s]
    interval: 5s
    timeout: 5s
    start_period: 10s

services:
  node1:
    <<: *node
    build: .
    command: [--insecure, --advertise, "node1:7400"]
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7480:7480"]
    volumes: ["node1:/data"]

  node2:
    <<: *node
    pull_policy: never
    depends_on: [node1]
    command: [--insecure, --advertise, "node2:7400"]
    ports: ["127.0.0.1:7401:7400", "127.0.0.1:7481:7480"]
    volumes: ["node2:/data"]

  node3:
    <<: *node
    pull_policy: never
    depends_on: [node1]
    command: [--insecure, --advertise, "node3:7400"]
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:7482:7480"]
    volumes: ["node3:/data"]

  node4:
    <<: *node
    pull_policy: never
    depends_on: [node1]
    command: [--insecure, --advertise, "node4:7400"]
    ports: ["127.0.0.1:7403:7400", "127.0.0.1:7483:7480"]
    volumes: ["node4:/data"]

  node5:
    <<: *node
    pull_policy: never
    depends_on: [node1]
    command: [--insecure, --advertise, "node5:7400"]
    ports: ["127.0.0.1:7404:7400", "127.0.0.1:7484:7480"]
    volumes: ["node5:/data"]

volumes:
  node1:
  node2:
  node3:
  node4:
  node5:
