FROM python:3.11.13-slim-bookworm

ARG EXTRAS=""
COPY . /russet
RUN pip install --no-cache-dir --constraint /russet/constraints.txt "/russet${EXTRAS}" \
    && useradd --create-home russet \
    && install -d -o russet /work
USER russet
WORKDIR /work
