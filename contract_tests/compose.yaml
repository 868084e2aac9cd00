# The brokers that the tests share. brokers/containers.py holds their URLs.
name: mqkit

x-healthcheck: &healthcheck
  interval: 2s
  timeout: 20s
  retries: 60

services:
  redis:
    image: redis:8
    command: [redis-server, --save, ""]
    ports: ["127.0.0.1:16379:6379"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, redis-cli, ping]

  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:19092:19092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: CLIENT://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: CLIENT://127.0.0.1:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CLIENT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 2
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_INDEX_SIZE_MAX_BYTES: 65536
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_COORDINATOR_APPEND_LINGER_MS: 0
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: 500
      KAFKA_GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: 1000
      KAFKA_GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: 100
      KAFKA_GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: 500
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]

  rabbitmq:
    image: rabbitmq:4
    ports: ["127.0.0.1:15673:5672"]
    environment:
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: +sbwt none +sbwtdcpu none +sbwtdio none
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]

  sqs:
    image: ministackorg/ministack:1.5.33
    ports: ["127.0.0.1:14566:14566"]
    environment:
      GATEWAY_PORT: 14566
      MINISTACK_HOST: 127.0.0.1
      IOT_MTLS_ENABLED: 0
      SFTP_ENABLED: 0
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 14566))"]

  pubsub:
    image: google/cloud-sdk:emulators
    command: [gcloud, beta, emulators, pubsub, start, --project=mqkit-test, "--host-port=0.0.0.0:8085"]
    ports: ["127.0.0.1:18085:8085"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8085"]

  postgres:
    image: postgres:18
    command: [postgres, --max_connections=300]
    ports: ["127.0.0.1:15432:5432"]
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host=127.0.0.1]
