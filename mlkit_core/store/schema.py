"""The database's layout. Version N is the first N migrations; a released migration never changes."""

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
)
