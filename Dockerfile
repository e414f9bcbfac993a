ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
# The image gets the versions that the tests ran with.
COPY pyproject.toml README.md LICENSE .ci/constraints.txt ./
COPY src src
RUN python -m venv /opt/gangline && /opt/gangline/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${BASE}
COPY --from=build /opt/gangline /opt/gangline
ENV PATH=/opt/gangline/bin:$PATH XDG_STATE_HOME=/var/lib
# OpenShift picks any user id, in group 0.
RUN install -d -o 65532 -g 0 -m 0775 /var/lib/gangline
USER 65532:65532
ENTRYPOINT ["gangline"]
CMD ["run"]
