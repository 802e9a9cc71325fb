# One of today's images with a release's code in it. It keeps today's dependencies, so torch is stored once.
ARG BASE
FROM ${BASE}
USER root
COPY . /usr/src/released
RUN pip install --no-cache-dir --compile --no-deps --force-reinstall /usr/src/released
USER 65532
