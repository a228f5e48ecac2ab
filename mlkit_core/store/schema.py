"""Defines the database's tables. Version N is the first N migrations, and a released migration never changes."""

MIGRATIONS: tuple[str, ...] = (
    """
    CREATE TABLE runs (
        id            TEXT PRIMARY KEY,
        name          TEXT NOT NULL,
        project       TEXT NOT NULL,
        tags          TEXT NOT NULL,  -- JSON array
        user          TEXT NOT NULL,
        output        TEXT NOT NULL,
        parameters    TEXT NOT NULL,  -- JSON object
        result        TEXT,           -- JSON object
        status        TEXT NOT NULL,
        status_reason TEXT NOT NULL DEFAULT '',
        stop_wanted   INTEGER NOT NULL DEFAULT 0,
        step          INTEGER NOT NULL DEFAULT 0,
        total_steps   INTEGER,
        created       REAL NOT NULL,  -- seconds since 1970, like every time here
        updated       REAL NOT NULL,
        finished      REAL
    );
    CREATE INDEX runs_by_output ON runs (output, finished);

    CREATE TABLE metrics (
        run_id  TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        metric  TEXT NOT NULL,
        variant TEXT NOT NULL,
        step    INTEGER NOT NULL,
        value   REAL,                 -- NULL where the value was not finite
        time    REAL NOT NULL,
        sent    INTEGER NOT NULL DEFAULT 0,  -- whether the run's mirror has it
        PRIMARY KEY (run_id, metric, variant, step)
    ) WITHOUT ROWID;

    CREATE TABLE logs (
        id     INTEGER PRIMARY KEY,
        run_id TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        level  TEXT NOT NULL,
        text   TEXT NOT NULL,
        time   REAL NOT NULL,
        sent   INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX logs_by_run ON logs (run_id, id);

    CREATE TABLE mirrors (
        run_id   TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
        server   TEXT NOT NULL,
        task_id  TEXT NOT NULL,
        model_id TEXT,
        state    TEXT
    );
    """,
    """
    CREATE TABLE plans (
        id       TEXT PRIMARY KEY,
        settings TEXT NOT NULL,  -- JSON object of train's settings
        created  REAL NOT NULL
    );
    """,
    """
    CREATE TABLE registered_models (
        name        TEXT PRIMARY KEY,
        model       TEXT NOT NULL,
        adapter     TEXT,
        url         TEXT,
        api_key_env TEXT  -- the variable's name, never the key
    );

    CREATE TABLE conversations (
        id            TEXT PRIMARY KEY,
        model         TEXT NOT NULL,
        adapter       TEXT,
        local_options TEXT NOT NULL,  -- JSON object, or null for an endpoint
        system        TEXT,
        idle_seconds  INTEGER NOT NULL,
        created       REAL NOT NULL,
        updated       REAL NOT NULL,
        closed        INTEGER NOT NULL
    );

    CREATE TABLE turns (
        conversation_id  TEXT NOT NULL REFERENCES conversations (id) ON DELETE CASCADE,
        number           INTEGER NOT NULL,
        prompt           TEXT NOT NULL,
        result           TEXT NOT NULL,  -- JSON object
        request_id       TEXT,
        arguments_digest TEXT NOT NULL,
        PRIMARY KEY (conversation_id, number)
    );

    CREATE TABLE answers (
        key              TEXT PRIMARY KEY,  -- the operation and the request's id
        arguments_digest TEXT NOT NULL,
        result           TEXT NOT NULL,  -- JSON object
        created          REAL NOT NULL
    );
    """,
    """
    ALTER TABLE runs ADD archived INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD attempt INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE runs ADD facts TEXT NOT NULL DEFAULT '{}';  -- JSON object
    ALTER TABLE runs ADD seconds_per_step REAL;
    ALTER TABLE runs ADD tokens_per_second REAL;
    ALTER TABLE runs ADD tracking_problem TEXT NOT NULL DEFAULT '';
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_creation ON runs (archived, created);

    ALTER TABLE mirrors ADD status TEXT;
    ALTER TABLE mirrors ADD attempt INTEGER;
    UPDATE mirrors SET status = json_extract(state, '$[0]'), attempt = 1, state = json_extract(state, '$[2]');
    CREATE INDEX mirrors_by_task ON mirrors (task_id);

    ALTER TABLE conversations ADD tools TEXT;  -- JSON array
    ALTER TABLE conversations ADD thinking INTEGER;
    ALTER TABLE turns ADD tool_results TEXT NOT NULL DEFAULT '[]';  -- JSON array

    INSERT INTO metrics
    SELECT runs.id, 'Summary', figure.key, -2147483648, figure.value, runs.updated, 0
    FROM runs, json_each(runs.result) AS figure
    WHERE figure.key IN ('eval_loss', 'best_step', 'final_loss') AND figure.value IS NOT NULL;

    -- A summary of each series, so that a look at a run never reads its points.
    CREATE TABLE series (
        run_id     TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
        metric     TEXT NOT NULL,
        variant    TEXT NOT NULL,
        iterations INTEGER NOT NULL,
        last_step  INTEGER NOT NULL,
        last_value REAL,
        min_step   INTEGER,
        min_value  REAL,
        max_step   INTEGER,
        max_value  REAL,
        PRIMARY KEY (run_id, metric, variant)
    ) WITHOUT ROWID;
    -- Beside one min() or max(), SQLite takes a bare column from the first row that has that value.
    CREATE VIEW series_from_points AS
    SELECT run_id, metric, variant, iterations, last_step, last_value, min_step, min_value, max_step, max_value FROM
        (SELECT run_id, metric, variant, count(*) AS iterations, max(step) AS last_step, value AS last_value
         FROM metrics GROUP BY run_id, metric, variant)
        JOIN (SELECT run_id, metric, variant, min(value) AS min_value, iif(value IS NULL, NULL, step) AS min_step
              FROM metrics GROUP BY run_id, metric, variant) USING (run_id, metric, variant)
        JOIN (SELECT run_id, metric, variant, max(value) AS max_value, iif(value IS NULL, NULL, step) AS max_step
              FROM metrics GROUP BY run_id, metric, variant) USING (run_id, metric, variant);
    INSERT INTO series SELECT * FROM series_from_points;
    CREATE TRIGGER summarize_point AFTER INSERT ON metrics BEGIN
        INSERT OR IGNORE INTO series (run_id, metric, variant, iterations, last_step)
        VALUES (NEW.run_id, NEW.metric, NEW.variant, 0, NEW.step);
        UPDATE series SET
            iterations = iterations + 1,
            last_step  = max(last_step, NEW.step),
            last_value = iif(NEW.step >= last_step, NEW.value, last_value),
            min_step   = iif(NEW.value < coalesce(min_value, 9e999), NEW.step, min_step),
            min_value  = iif(NEW.value < coalesce(min_value, 9e999), NEW.value, min_value),
            max_step   = iif(NEW.value > coalesce(max_value, -9e999), NEW.step, max_step),
            max_value  = iif(NEW.value > coalesce(max_value, -9e999), NEW.value, max_value)
        WHERE run_id = NEW.run_id AND metric = NEW.metric AND variant = NEW.variant;
    END
    """,
    """
    CREATE TABLE store (id TEXT NOT NULL);  -- one row
    INSERT INTO store VALUES (hex(randomblob(16)))
    """,
    """
    -- A turn's images are a JSON array of data URIs.
    ALTER TABLE turns ADD images TEXT NOT NULL DEFAULT '[]'
    """,
)
