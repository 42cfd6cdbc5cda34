# Any image with Python 3.11 or newer, its venv module and useradd will do.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=bridge,files,gateway,otel
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python3 -m venv /opt/natter
# First the dependencies, through a package that holds only its version, so that a change to the code reuses this layer.
COPY pyproject.toml constraints.txt LICENSE ./
COPY service/natter/version.py service/natter/
RUN touch README.md && /opt/natter/bin/pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"
COPY service service
RUN /opt/natter/bin/pip install --no-deps --force-reinstall .

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/natter --shell /usr/sbin/nologin natter
COPY --from=build /opt/natter /opt/natter
ENV PATH=/opt/natter/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NATTER_HTTP__LISTEN=0.0.0.0:9464
# By number, or Kubernetes could not tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/natter
EXPOSE 8080 9464
# No shell in between: natter gets SIGTERM itself, and drains.
ENTRYPOINT ["natter"]
CMD ["serve"]
