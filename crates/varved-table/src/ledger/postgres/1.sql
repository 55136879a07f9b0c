-- `ledger` is the id in a table's or a group's postgres.json. `table_id` is empty in the ledger of a lone table.
CREATE TABLE varved_entries (ledger text, number bigint, content text NOT NULL, PRIMARY KEY (ledger, number));

CREATE TABLE varved_checkpoints (
    ledger text, table_id text, number bigint, content text NOT NULL, PRIMARY KEY (ledger, table_id, number)
);

CREATE TABLE varved_claims (
    ledger text, table_id text, instant_ms bigint, token text NOT NULL, PRIMARY KEY (ledger, table_id, instant_ms)
);

CREATE TABLE varved_floors (ledger text, table_id text, number bigint NOT NULL, PRIMARY KEY (ledger, table_id));

CREATE TABLE varved_members (ledger text, name text, id text NOT NULL, pruned bigint NOT NULL, PRIMARY KEY (ledger, name));

-- Stands in for a create-only put, for the few files that point to a ledger.
CREATE TABLE varved_pointers (url text PRIMARY KEY, content text NOT NULL, is_written boolean NOT NULL);

-- For people: the data files that the kept entries wrote. A key is the hex of bytes that sort as it does.
CREATE VIEW varved_files AS
SELECT ledger, number AS entry, change ->> 'table' AS table_id, written #>> '{file,path}' AS path,
    (written #>> '{file,size}')::bigint AS size, (written #>> '{file,rows}')::bigint AS rows,
    (written #>> '{file,deletes}')::bigint AS deletes,
    written #>> '{file,range,0}' AS least_key, written #>> '{file,range,1}' AS greatest_key
FROM varved_entries,
    json_array_elements(content::json #> '{content,changes}') AS change,
    json_array_elements(coalesce(change #> '{change,commit,files}', change #> '{change,compacted,bases}')) AS written;
