# From the repository's root: docker build --file ops/Dockerfile --tag pgsluice:0.3.0 .
# Then: docker run --env PGSLUICE_DATABASE_URL --env PGSLUICE_QUEUE_URL --stop-timeout 30 pgsluice:0.3.0
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/pgsluice && /opt/pgsluice/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/pgsluice /opt/pgsluice
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin pgsluice
# A number, so that Kubernetes can tell that it is not root.
USER 10001
ENV PATH=/opt/pgsluice/bin:$PATH
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9737/livez', timeout=5)"]
ENTRYPOINT ["pgsluice"]
CMD ["serve"]
