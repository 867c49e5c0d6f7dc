-- The source. txid is the transaction that last wrote the row.
CREATE TABLE entries (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account bigint NOT NULL,
    cents   bigint NOT NULL,
    txid    xid8   NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX entries_changes ON entries (txid, id);

CREATE FUNCTION set_entry_txid() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.txid := pg_current_xact_id();
    RETURN NEW;
END $$;
CREATE TRIGGER set_txid BEFORE UPDATE ON entries FOR EACH ROW EXECUTE FUNCTION set_entry_txid();

-- The target, which may be in another database.
CREATE TABLE entries_copy (
    id      bigint PRIMARY KEY,
    account bigint NOT NULL,
    cents   bigint NOT NULL,
    txid    xid8   NOT NULL
);
