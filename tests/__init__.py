"""pgx installs a package named `tests`. With this file, worker processes find ours first."""
