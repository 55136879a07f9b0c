-- The source database. PostgreSQL runs this once, when its volume is empty.
CREATE TABLE customers (
  id integer PRIMARY KEY,
  name text NOT NULL,
  email text,
  card_number text
);

CREATE TABLE orders (
  id bigint PRIMARY KEY,
  customer_id integer NOT NULL REFERENCES customers,
  region text NOT NULL,
  status text NOT NULL DEFAULT 'placed',
  total numeric(12, 2) NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now()
);

INSERT INTO customers VALUES
  (1, 'Ada', 'ada@example.com', '0000-0001'),
  (2, 'Björn', 'bjorn@example.com', '0000-0002');

INSERT INTO orders (id, customer_id, region, total) VALUES
  (1, 1, 'eu', 19.90),
  (2, 1, 'us', 250.00),
  (3, 2, 'eu', 7.25);

-- Debezium needs to read the tables for its snapshot, and then the log.
CREATE ROLE debezium LOGIN REPLICATION PASSWORD 'debezium-secret' IN ROLE pg_read_all_data;
-- During an incremental snapshot, it also marks the start and the end of each chunk here.
CREATE TABLE debezium_signal (id varchar(64) PRIMARY KEY, type varchar(32) NOT NULL, data varchar(2048));
GRANT INSERT ON debezium_signal TO debezium;
-- Tables are named, since PostgreSQL refuses UPDATE and DELETE on a published table that has no key. The option sends a
-- partitioned table's changes under its own name.
CREATE PUBLICATION shop FOR TABLE customers, orders, debezium_signal WITH (publish_via_partition_root = true);
