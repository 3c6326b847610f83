# Three nodes. `deploy/cluster up` builds their image, makes their secret and starts them.
x-node: &node
  image: ${WEIR_IMAGE:-weir:local}
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]

x-environment: &environment
  WEIR_PEERS: n1=n1:7650,n2=n2:7650,n3=n3:7650
  WEIR_PEER_ADDR: 0.0.0.0:7650
  WEIR_CLUSTER_SECRET: ${WEIR_CLUSTER_SECRET:?start the cluster with deploy/cluster up}
  # The ports are open only to this machine and to containers on the cluster's network.
  WEIR_ALLOW_ANONYMOUS: "true"
  # The machine and the containers reach a node by different addresses, so clients must stay on those they were given.
  WEIR_RELAY: "true"
  WEIR_REPLICATION: ${WEIR_REPLICATION:-}
  WEIR_MEMORY_LIMIT: ${WEIR_MEMORY_LIMIT:-}

# A node's HTTP port is the same inside and out, since its other ports tell the command line where it is.
services:
  n1:
    <<: *node
    hostname: n1
    environment:
      <<: *environment
      WEIR_NODE_ID: n1
      WEIR_HTTP_ADDR: 0.0.0.0:${WEIR_N1_HTTP_PORT:-8080}
    ports:
      - 127.0.0.1:${WEIR_N1_PULSAR_PORT:-6650}:6650
      - 127.0.0.1:${WEIR_N1_NATS_PORT:-4222}:4222
      - 127.0.0.1:${WEIR_N1_HTTP_PORT:-8080}:${WEIR_N1_HTTP_PORT:-8080}
    volumes: ["n1:/data"]

  n2:
    <<: *node
    hostname: n2
    environment:
      <<: *environment
      WEIR_NODE_ID: n2
      WEIR_HTTP_ADDR: 0.0.0.0:${WEIR_N2_HTTP_PORT:-8081}
    ports:
      - 127.0.0.1:${WEIR_N2_PULSAR_PORT:-6651}:6650
      - 127.0.0.1:${WEIR_N2_NATS_PORT:-4223}:4222
      - 127.0.0.1:${WEIR_N2_HTTP_PORT:-8081}:${WEIR_N2_HTTP_PORT:-8081}
    volumes: ["n2:/data"]

  n3:
    <<: *node
    hostname: n3
    environment:
      <<: *environment
      WEIR_NODE_ID: n3
      WEIR_HTTP_ADDR: 0.0.0.0:${WEIR_N3_HTTP_PORT:-8082}
    ports:
      - 127.0.0.1:${WEIR_N3_PULSAR_PORT:-6652}:6650
      - 127.0.0.1:${WEIR_N3_NATS_PORT:-4224}:4222
      - 127.0.0.1:${WEIR_N3_HTTP_PORT:-8082}:${WEIR_N3_HTTP_PORT:-8082}
    volumes: ["n3:/data"]

volumes:
  n1:
  n2:
  n3:
