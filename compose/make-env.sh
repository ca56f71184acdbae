#!/bin/sh
# Writes .env with fresh passwords. It never replaces one: the volumes remember the old passwords.
set -euC
cd "$(dirname "$0")"
if [ -e .env ]; then
    echo ".env already exists, and is left as it is."
    exit
fi
umask 077
for name in REDIS_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY GRAFANA_PASSWORD; do
    echo "$name=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
done > .env
echo "Wrote .env. Grafana's user is admin, and its password is GRAFANA_PASSWORD there."
