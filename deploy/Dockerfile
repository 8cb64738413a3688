# From the repository's root: docker build -f deploy/Dockerfile -t seamline .
FROM python:3.11-slim AS build
# The compiler builds the pump, and stays out of the final image.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml README.md hatch_build.py ./
COPY proxy proxy
# For a smaller image, name only those you use: --build-arg EXTRAS=postgres
ARG EXTRAS=redis,postgres,otel,aws,google,azure,oidc
RUN python -m venv /opt/seamline && /opt/seamline/bin/pip install --no-cache-dir ".[$EXTRAS]"
# An install whose compiler fails goes on without the pump. This build stops instead.
RUN /opt/seamline/bin/python -I -c 'import proxy.net._pump'

# The load generator, for the Compose profile.
FROM build AS bench
RUN /opt/seamline/bin/pip install --no-cache-dir '.[bench]'
COPY bench bench
USER 10001
ENTRYPOINT ["/opt/seamline/bin/python", "-m", "bench"]

FROM python:3.11-slim
COPY --from=build /opt/seamline /opt/seamline
ENV PATH=/opt/seamline/bin:$PATH SEAMLINE_HOST=0.0.0.0 XDG_STATE_HOME=/var/lib/seamline
# The ledger is kept here unless the config names another.
RUN install -d -o 10001 -g 0 -m 770 /var/lib/seamline
VOLUME /var/lib/seamline
USER 10001
EXPOSE 8790
ENTRYPOINT ["seamline"]
CMD ["serve"]
