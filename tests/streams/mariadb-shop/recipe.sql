-- Allows zero dates.
SET sql_mode = 'STRICT_ALL_TABLES';

CREATE TABLE customers (
  id UUID PRIMARY KEY, number INT NOT NULL, name VARCHAR(80) NOT NULL, profile JSON, joined YEAR,
  active BIT(1) NOT NULL, flags BIT(12), tier ENUM('free', 'plus', 'größe'), channels SET('mail', 'sms', 'post'),
  tiny TINYINT UNSIGNED, small SMALLINT UNSIGNED, medium MEDIUMINT UNSIGNED, plain INT UNSIGNED, big BIGINT UNSIGNED,
  balance DECIMAL(12,2), exact DECIMAL(38,10), weight DOUBLE, avatar BLOB,
  born DATE, seen_at DATETIME(6), created_at DATETIME, updated_at TIMESTAMP(3) NULL, call_at TIME(6));
CREATE TABLE carts (id INT PRIMARY KEY, customer UUID NOT NULL, total DECIMAL(10,2) NOT NULL);

-- None ends in a zero byte, which Debezium moves to the front when it reads the binlog.
CREATE FUNCTION uuid_of(n INT) RETURNS CHAR(36) DETERMINISTIC
  RETURN CONCAT(LEFT(MD5(n), 8), '-0000-4000-8000-', RIGHT(MD5(n), 10), 'ab');

CREATE PROCEDURE add_customers(n INT, last INT)
  WHILE n <= last DO
    START TRANSACTION;
    INSERT INTO customers VALUES (
      uuid_of(n), n, CONCAT(ELT(1 + n % 5, 'Ada', 'Björn', '🦀', '大輔', 'O''Neil'), ' ', n),
      IF(n % 6, JSON_OBJECT('n', n, 'tags', JSON_ARRAY('é', TRUE, NULL)), NULL), IF(n % 8, 1901 + n * 2 % 255, NULL),
      n % 4 > 0, IF(n % 11, n * 37 % 4096, NULL), ELT(1 + n % 4, 'free', 'plus', 'größe', NULL), IF(n % 9, n % 8, NULL),
      255 - n, 65535 - n, 16777215 - n, 4294967295 - n, 9223372036854775807 - n,
      n * 733 % 50000 / 100 - 250, IF(n % 7, 9999999999999999999999999999.9999999999 - n, NULL), n / 7e0,
      IF(n % 5, UNHEX(MD5(n)), NULL),
      IF(n % 10, DATE '1950-01-01' + INTERVAL n * 161 DAY, '0000-00-00'),
      IF(n % 12, TIMESTAMP '1969-11-01 00:00:00.000001' + INTERVAL n DAY, '0000-00-00 00:00:00'),
      IF(n % 13, TIMESTAMP '2024-02-26 00:00:00' + INTERVAL n * 1187 SECOND, NULL),
      IF(n % 14, TIMESTAMP '2024-02-26 00:00:00.125' + INTERVAL n * 1188 SECOND, '0000-00-00 00:00:00'),
      SEC_TO_TIME(n * 907 % 86400 + 0.000123));
    INSERT INTO carts VALUES (n, uuid_of(n), n * 1.25);
    COMMIT;
    SET n = n + 1;
  END WHILE;

CALL add_customers(1, 50);

-- @start
CALL add_customers(51, 80);
FLUSH BINARY LOGS;
TRUNCATE carts;
CALL add_customers(81, 110);
INSERT INTO carts VALUES (1, uuid_of(1), -0.01);

-- Updates: to and from null, and the ends of each range. Rows up to 25 stay as the snapshot sent them.
UPDATE customers SET profile = IF(profile IS NULL, '[]', NULL), tier = 'plus', channels = '' WHERE number > 25 AND number % 7 = 0;
UPDATE customers SET flags = 4095, joined = 2155, tiny = 0, balance = -9999999999.99, avatar = '' WHERE number > 25 AND number % 9 = 1;
UPDATE customers SET born = '9999-12-31', seen_at = '9999-12-31 23:59:59.999999', updated_at = '2038-01-19 03:14:07' WHERE number = 31;
UPDATE carts SET total = total * 2 WHERE id % 3 = 0;

-- Deletes, then one of the keys again.
DELETE FROM customers WHERE number % 13 = 3;
DELETE FROM carts WHERE id % 10 = 5;
CALL add_customers(55, 55);

-- Key changes.
UPDATE customers SET id = uuid_of(number + 1000) WHERE number > 25 AND number % 15 = 2;
UPDATE carts SET id = id + 1000 WHERE id % 10 = 7;

-- A new column, in which older rows have null.
ALTER TABLE customers ADD COLUMN note TEXT AFTER name;
UPDATE customers SET note = 'line one\n"line two"' WHERE number > 25 AND number % 6 = 0;

-- Never reaches the stream.
BEGIN;
DELETE FROM customers;
ROLLBACK;

UPDATE carts SET total = 0 WHERE id = 1;
