# PostgreSQL -> Debezium -> Kafka -> varved -> MinIO, for trying varved out. In this folder:
#
#   docker compose up --build --wait
#   docker compose exec postgres psql -U postgres shop -c "UPDATE orders SET status = 'shipped' WHERE id = 1"
#   docker compose exec varved varved read s3://varved/lake/shop_public_orders
#
# The passwords are public, so ports are published on 127.0.0.1 alone.
name: varved

x-patiently: &patiently
  interval: 5s
  timeout: 15s
  start_period: 3m

# MinIO's makers publish no new images. This is a community build, which holds the client `mc` too.
x-minio: &minio pgsty/minio:RELEASE.2026-08-04T00-00-00Z
x-debezium: &debezium quay.io/debezium/connect:3.6.3.Final

services:
  varved:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: varved:0.1.0
    pull_policy: build
    depends_on:
      bucket: { condition: service_completed_successfully }
      connector: { condition: service_completed_successfully }
    # Not in the config, so that commands such as `varved read` find the store too.
    environment:
      AWS_ENDPOINT: http://minio:9000
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: varved
      AWS_SECRET_ACCESS_KEY: varved-secret
      # The status page's password, with any user name.
      VARVED_HTTP__TOKEN: varved-secret
    ports:
      - 127.0.0.1:8480:8480
    volumes:
      # The folder, since a mounted file misses the edits of an editor that replaces it.
      - ./compose/varved:/etc/varved:ro
      - spill:/tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The config's `memory`, and room for commands that run beside the daemon.
    mem_limit: 1g
    # The last commits may take 25 s.
    stop_grace_period: 40s
    restart: on-failure

  postgres:
    image: postgres:17
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: postgres-secret
    volumes:
      - ./compose/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *patiently
      # Over TCP, which stays closed until shop.sql has run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]

  kafka:
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *patiently
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]

  connect:
    image: *debezium
    depends_on:
      kafka: { condition: service_healthy }
    environment:
      BOOTSTRAP_SERVERS: kafka:9092
      GROUP_ID: connect
      CONFIG_STORAGE_TOPIC: connect-configs
      OFFSET_STORAGE_TOPIC: connect-offsets
      STATUS_STORAGE_TOPIC: connect-status
    healthcheck:
      <<: *patiently
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8083/health"]

  # Registers the connector, and exits. A PUT can be repeated.
  connector:
    image: *debezium
    depends_on:
      connect: { condition: service_healthy }
      postgres: { condition: service_healthy }
    entrypoint:
      - curl
      - --fail-with-body
      - --no-progress-meter
      - --retry
      - "10"
      - --retry-all-errors
      - --request
      - PUT
      - --header
      - "Content-Type: application/json"
      - --data
      - "@/connector.json"
      - http://connect:8083/connectors/shop/config
    volumes:
      - ./compose/connector.json:/connector.json:ro

  minio:
    image: *minio
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: varved
      MINIO_ROOT_PASSWORD: varved-secret
    ports:
      - 127.0.0.1:9000:9000
    volumes:
      - minio:/data
    healthcheck:
      <<: *patiently
      test: [CMD, mc, ready, local]

  # Makes the bucket, and exits.
  bucket:
    image: *minio
    depends_on:
      minio: { condition: service_healthy }
    entrypoint: [mc, mb, --ignore-existing, store/varved]
    environment:
      MC_HOST_store: http://varved:varved-secret@minio:9000

volumes:
  kafka:
  minio:
  postgres:
  spill:
