ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/gangline && /opt/gangline/bin/pip install --no-cache-dir .

FROM ${BASE}
COPY --from=build /opt/gangline /opt/gangline
ENV PATH=/opt/gangline/bin:$PATH XDG_STATE_HOME=/var/lib
RUN install -d -o 65532 -g 65532 /var/lib/gangline
USER 65532:65532
ENTRYPOINT ["gangline"]
CMD ["run"]
